"""Dividing a batch's decisions into mini-batches, and a mini-batch into micro-batches on ranks."""

import math

import torch
from torch import Tensor

from triga import seeds
from triga.policy import SharedPrefixes
from triga.ragged import offsets_of, segment_elements
from triga.tuning.padding import TRAINING_SIZES, bucket_step

_FULL_ENOUGH = 0.85
"""A packed micro-batch ends between two prefixes if it is then this full. Otherwise a prefix stands in two."""


def minibatches(count: int, size: int | None, key: Tensor, together: Tensor | None = None) -> list[Tensor]:
    """Return a shuffle of `count` decisions, in near-equal parts of at most `size`.

    Each part is sorted, which keeps a group's members together for whatever they share. `together` has the
    lengths of runs of decisions that move as one, and that only the end of a part can divide.
    """
    if together is None:
        order = seeds.permutations(key.reshape(1), count)[0]
    else:
        order = segment_elements(offsets_of(together), seeds.permutations(key.reshape(1), len(together))[0])
    return [part.sort().values for part in order.tensor_split(math.ceil(count / (size or count)))]


def microbatches(
    costs: Tensor,
    budget: int,
    ranks: int,
    rank_of: Tensor | None = None,
    groups: Tensor | None = None,
    *,
    bucketed: bool = False,
) -> list[list[Tensor]]:
    """Divide decisions into each rank's micro-batches, which are runs of indices into `costs`.

    Unless `rank_of` says where each goes, ranks get near-equal totals. A run fits the budget even if padded to its
    longest member; a decision over the budget goes alone. Given `groups`, a run ends between two if it can. All ranks
    get the same number of runs, at least one, so some may be empty. If `bucketed`, a full run has one of the tuned
    path's few sizes, and so needs no filler rows.
    """
    rank_of = _balanced(costs, ranks) if rank_of is None else rank_of
    shares = ((rank_of == rank).nonzero().flatten() for rank in range(ranks))
    return _equal_counts([_runs(indices, costs, budget, groups, bucketed) for indices in shares])


def packed_microbatches(costs: Tensor, prefixes: SharedPrefixes, budget: int, ranks: int) -> list[list[Tensor]]:
    """Divide as `microbatches` does, for a policy that pads nothing and holds the prefix of neighbours only once.

    Three decisions that each cost 10 and share a prefix of 6 take 10 + 4 + 4 tokens of the budget.
    """
    rank_of = _balanced(_packed_costs(torch.arange(len(costs)), costs, prefixes), ranks)
    shares = ((rank_of == rank).nonzero().flatten() for rank in range(ranks))
    return _equal_counts([_packed_runs(indices, costs, prefixes, budget) for indices in shares])


def _packed_costs(indices: Tensor, costs: Tensor, prefixes: SharedPrefixes) -> Tensor:
    """Return the tokens that each of these decisions adds to those before it."""
    ids = prefixes.ids[indices]
    repeats = ids.diff(prepend=ids[:1] + 1) == 0
    return costs[indices] - torch.where(repeats, prefixes.lengths[indices], 0)


def _packed_runs(indices: Tensor, costs: Tensor, prefixes: SharedPrefixes, budget: int) -> list[Tensor]:
    runs = []
    while len(indices):
        totals = _packed_costs(indices[:budget], costs, prefixes).cumsum(0)
        fitting = max(1, int((totals <= budget).sum()))
        ends = prefixes.ids[indices[: fitting + 1]].diff().nonzero()
        if fitting < len(indices) and len(ends) and totals[ends[-1]] >= _FULL_ENOUGH * budget:
            fitting = int(ends[-1]) + 1
        runs.append(indices[:fitting])
        indices = indices[fitting:]
    return runs


def _balanced(costs: Tensor, ranks: int) -> Tensor:
    """Return each decision's rank, so that the ranks get near-equal totals."""
    middles = costs.cumsum(0) - costs / 2
    return (middles * ranks / costs.sum()).long().clamp(max=ranks - 1)


def _equal_counts(plans: list[list[Tensor]]) -> list[list[Tensor]]:
    longest = max(1, *map(len, plans))
    return [plan + [torch.arange(0)] * (longest - len(plan)) for plan in plans]


def _runs(indices: Tensor, costs: Tensor, budget: int, groups: Tensor | None, bucketed: bool) -> list[Tensor]:
    runs = []
    while len(indices):
        widths = costs[indices[:budget]].cummax(0).values
        fitting = max(1, int((widths * torch.arange(1, len(widths) + 1) <= budget).sum()))
        if bucketed and fitting < len(indices):
            fitting -= fitting % bucket_step(fitting, TRAINING_SIZES)
        if groups is not None and fitting < len(indices):
            ends = groups[indices[: fitting + 1]].diff().nonzero()
            fitting = int(ends[-1]) + 1 if len(ends) else fitting
        runs.append(indices[:fitting])
        indices = indices[fitting:]
    return runs
