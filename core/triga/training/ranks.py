"""The trainer's view of torch.distributed. Without a process group there is one rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Replica:
    """The ranks that score the same micro-batches."""

    index: int
    count: int
    is_output_rank: bool = True
    """Whether this rank is the one whose scores count."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum over ranks, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_each(tensors: Sequence[Tensor]) -> None:
    """Sum each of these tensors over the ranks, in place, with one collective for them all."""
    if count() > 1 and tensors:
        sums = all_reduce_sum(torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, total in zip(tensors, sums.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


def all_reduce_max(value: float) -> float:
    """Return the largest of the ranks' values."""
    tensor = torch.tensor(value, dtype=torch.float64)
    if count() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def all_reduce_named(terms: Mapping[str, Tensor]) -> dict[str, float]:
    """Sum named values over the ranks, of which some may lack a name."""
    mine = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True)) if terms else {}
    every = [mine] * count()
    if count() > 1:
        dist.all_gather_object(every, mine)
    return {name: sum(theirs.get(name, 0.0) for theirs in every) for name in max(every, key=len)}
