"""Dividing a batch's decisions into mini-batches and among ranks, and a rank's share into micro-batches."""

import math

import torch
from torch import Tensor

from triga import seeds
from triga.capabilities import SharedPrefixes
from triga.compilation.padding import TRAINING_SIZES, bucket_step
from triga.ragged import offsets_of, segment_elements
from triga.stored_inputs import Workload

_FULL_ENOUGH = 0.85
"""A packed micro-batch ends between two prefixes if it is then this full. Otherwise a prefix stands in two."""


def minibatches(
    count: int, size: int | None, key: Tensor, together: Tensor | None = None, parts: int | None = None
) -> list[Tensor]:
    """Return a shuffle of `count` decisions, in near-equal parts of at most `size`, and at least `parts` of them.

    Each part is sorted, which keeps a group's members together for whatever they share. `together` has the
    lengths of runs of decisions that move as one, and that only the end of a part can divide.
    """
    if together is None:
        order = seeds.permutations(key.reshape(1), count)[0]
    else:
        order = segment_elements(offsets_of(together), seeds.permutations(key.reshape(1), len(together))[0])
    parts = max(math.ceil(count / (size or count)), min(parts or 1, count))
    return [part.sort().values for part in order.tensor_split(parts)]


def workload(count: int, costs: Tensor | int, prefixes: SharedPrefixes | None, continues: Tensor | None) -> Workload:
    """Work out what each of `count` decisions adds to the one before it, from what `Policy` says of them."""
    costs = torch.as_tensor(costs).cpu().expand(count)
    added = costs if prefixes is None else _packed_costs(torch.arange(count), costs, prefixes)
    continues = torch.zeros(count, dtype=torch.bool) if continues is None else continues
    return Workload(torch.where(continues, costs - costs.roll(1), added).clamp(min=1), continues)


def owners(work: Workload, kinds: Tensor, ranks: int) -> Tensor:
    """Return each decision's rank, so that the ranks get near-equal costs of each kind. Neighbours stay together.

    A sequence is divided only where its decisions differ in kind.

        cost       4 4 1 7 8
        continues  0 0 1 0 0
        kinds      0 0 0 0 1
        on 2 ranks 0 0 0 1 1
    """
    kinds, order = kinds.sort(stable=True)
    starts_kind = kinds.diff(prepend=kinds[:1] - 1) != 0
    sequences = (~work.continues).cumsum(0)[order]
    starts_run = starts_kind | (sequences.diff(prepend=sequences[:1]) != 0)
    run, kind = starts_run.cumsum(0) - 1, starts_kind.cumsum(0)[starts_run] - 1
    run_costs = run.bincount(work.cost[order].double())
    kind_costs = kind.bincount(run_costs)
    middles = run_costs.cumsum(0) - run_costs / 2 - (kind_costs.cumsum(0) - kind_costs)[kind]
    rank_of_run = (middles * ranks / kind_costs[kind]).long().clamp(max=ranks - 1)
    return torch.empty_like(order).scatter_(0, order, rank_of_run[run])


def microbatches(costs: Tensor, budget: int, groups: Tensor | None = None, *, bucketed: bool = False) -> list[Tensor]:
    """Divide one rank's decisions into micro-batches, which are runs of indices into `costs`.

    A run fits the budget even if padded to its longest member, and a decision over the budget goes alone. Given
    `groups`, a run ends between two if it can. If `bucketed`, a full run has one of the compiled path's few sizes,
    and so needs no filler rows.
    """
    indices, runs = torch.arange(len(costs)), []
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


def packed_microbatches(costs: Tensor, prefixes: SharedPrefixes, budget: int) -> list[Tensor]:
    """Divide as `microbatches` does, for a policy that pads nothing and holds the prefix of neighbours only once.

    Three decisions that each cost 10 and share a prefix of 6 take 10 + 4 + 4 tokens of the budget.
    """
    indices, runs = torch.arange(len(costs)), []
    while len(indices):
        totals = _packed_costs(indices[:budget], costs, prefixes).cumsum(0)
        fitting = max(1, int((totals <= budget).sum()))
        ends = prefixes.ids[indices[: fitting + 1]].diff().nonzero()
        if fitting < len(indices) and len(ends) and totals[ends[-1]] >= _FULL_ENOUGH * budget:
            fitting = int(ends[-1]) + 1
        runs.append(indices[:fitting])
        indices = indices[fitting:]
    return runs


def _packed_costs(indices: Tensor, costs: Tensor, prefixes: SharedPrefixes) -> Tensor:
    """Return the tokens that each of these decisions adds to those before it."""
    ids = prefixes.ids[indices]
    repeats = ids.diff(prepend=ids[:1] + 1) == 0
    return costs[indices] - torch.where(repeats, prefixes.lengths[indices], 0)
