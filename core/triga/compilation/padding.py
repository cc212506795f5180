"""Rounding sizes up to a few values, because each new shape costs a CUDA graph or a cuDNN plan."""

import torch
from torch import Tensor

ACTING_SIZES = 4
"""Batch sizes in each doubling, for an engine. Each is a CUDA graph."""
TRAINING_SIZES = 8
"""Micro-batch sizes in each doubling, for a trainer. Each is only a plan of cuDNN's, so there can be more."""


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def bucket_size(size: int, per_doubling: int) -> int:
    """Round up to a ladder that has `per_doubling` sizes, itself a power of two, from one power of two to the next.

    The padding is less than 1 / `per_doubling` of the size.

        per_doubling=1:  1, 2, 4, 8, 16, 32, ...
        per_doubling=4:  1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, ...
    """
    return round_up(size, bucket_step(size, per_doubling))


def bucket_step(size: int, per_doubling: int) -> int:
    """Return the distance between that ladder's sizes, around this one."""
    power_of_two = 1 << (size.bit_length() - 1)
    return max(1, power_of_two // per_doubling)


def padded_rows(count: int, size: int) -> Tensor:
    """Return `size` indices that take `count` rows in order, and then repeat the last. (3, 5) gives 0, 1, 2, 2, 2."""
    return torch.arange(size).clamp(max=count - 1)
