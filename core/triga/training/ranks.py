"""The trainer's view of torch.distributed. Without a process group there is one rank."""

import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def add_up(tensor: Tensor) -> Tensor:
    """Sum over ranks, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor
