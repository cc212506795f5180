"""Dividing a batch's decisions into mini-batches, and a mini-batch into micro-batches on ranks."""

import math

import torch
from torch import Tensor

from triga import seeds


def minibatches(count: int, size: int | None, key: Tensor) -> list[Tensor]:
    """A shuffle of `count` decisions, in near-equal parts of at most `size`.

    Each part is sorted, which keeps a group's members together for whatever they share.
    """
    order = seeds.permutations(key.reshape(1), count)[0]
    return [part.sort().values for part in order.tensor_split(math.ceil(count / (size or count)))]


def microbatches(
    costs: Tensor, budget: int, ranks: int, rank_of: Tensor | None = None, groups: Tensor | None = None
) -> list[list[Tensor]]:
    """For each rank, runs of indices into `costs`.

    Unless `rank_of` says where each goes, ranks get near-equal totals. A run fits the budget even if padded to its
    longest member; a decision over the budget goes alone. Given `groups`, a run ends between two if it can. All ranks
    get the same number of runs, at least one, so some may be empty.
    """
    if rank_of is None:
        middles = costs.cumsum(0) - costs / 2
        rank_of = (middles * ranks / costs.sum()).long().clamp(max=ranks - 1)
    plans = [_runs((rank_of == rank).nonzero().flatten(), costs, budget, groups) for rank in range(ranks)]
    longest = max(1, *map(len, plans))
    return [plan + [torch.arange(0)] * (longest - len(plan)) for plan in plans]


def _runs(indices: Tensor, costs: Tensor, budget: int, groups: Tensor | None) -> list[Tensor]:
    runs = []
    while len(indices):
        widths = costs[indices[:budget]].cummax(0).values
        fitting = max(1, int((widths * torch.arange(1, len(widths) + 1) <= budget).sum()))
        if groups is not None and fitting < len(indices):
            ends = groups[indices[: fitting + 1]].diff().nonzero()
            fitting = int(ends[-1]) + 1 if len(ends) else fitting
        runs.append(indices[:fitting])
        indices = indices[fitting:]
    return runs
