"""Keyed randomness. A draw depends on what it is for, never on which worker makes it or what was drawn before."""

from enum import IntEnum

import torch
from torch import Tensor


class SeedStream(IntEnum):
    """What a random draw is for. It is part of the draw's key, so that no two purposes share numbers."""

    TRAIN = 0
    EVAL = 1
    WARMUP = 2
    MINIBATCH = 3
    SCORE = 4
    RECORD = 5
    AUGMENT = 6
    REPLAY = 7
    TAKE_OVER = 8
    DITHER = 9


def _mix(x: Tensor) -> Tensor:
    """Hash with SplitMix64, in int64 arithmetic that wraps. The masks make the shifts logical."""
    x = x - 0x61C8864680B583EB
    x = (x ^ ((x >> 30) & (2**34 - 1))) * -0x40A7B892E31B1A47
    x = (x ^ ((x >> 27) & (2**37 - 1))) * -0x6B2FB644ECCEEE15
    return x ^ ((x >> 31) & (2**33 - 1))


def _mix_number(x: int) -> int:
    """Give what `_mix` gives, without a tensor, whose dozen operations would take far longer."""
    x = (x - 0x61C8864680B583EB) % 2**64
    x = (x ^ (x >> 30)) * -0x40A7B892E31B1A47 % 2**64
    x = (x ^ (x >> 27)) * -0x6B2FB644ECCEEE15 % 2**64
    return ((x ^ (x >> 31)) + 2**63) % 2**64 - 2**63


def key(*parts: int | Tensor) -> Tensor:
    """Hash some numbers into a 64-bit key, which seeds random draws. Tensors among them broadcast."""
    state: int | Tensor = 0
    for part in parts:
        mixed = state ^ part
        state = _mix(mixed) if isinstance(mixed, Tensor) else _mix_number(int(mixed))
    return state if isinstance(state, Tensor) else torch.tensor(state)


def generator(*parts: int) -> torch.Generator:
    """Return a generator on the host, for many draws that always come in the same order, and all on one worker."""
    return torch.Generator().manual_seed(int(key(*parts)))


def uniform(keys: Tensor, count: int) -> Tensor:
    """Return [keys, count] float64 draws, uniform inside (0, 1)."""
    bits = key(keys[:, None], torch.arange(count, device=keys.device)) & (2**52 - 1)
    return (bits.double() + 0.5) / 2**52


def normal(keys: Tensor, count: int) -> Tensor:
    """Return [keys, count] float32 draws from the standard normal."""
    return torch.special.ndtri(uniform(keys, count)).float()


def permutations(keys: Tensor, count: int) -> Tensor:
    """Return [keys, count], where each row is a shuffle of 0 to count - 1."""
    return uniform(keys, count).argsort(dim=1, stable=True)
