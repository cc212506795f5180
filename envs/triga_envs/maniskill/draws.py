"""Starts that depend on each episode's own seed, where ManiSkill draws all of a reset's rows from one generator."""

import sys
import zlib
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MASK = 2**32 - 1


class RowDraws(TorchFunctionMode):
    """Inside it, a draw of torch's with a row for each seed takes each row from that seed alone.

    A draw is told apart by the lines that led to it, and not by a count, so a loop that goes on for the sake of one
    row does not shift what the others draw afterwards.
    """

    def __init__(self, seeds: Tensor) -> None:
        super().__init__()
        self._seeds = seeds
        self._visits: Counter[tuple[int, ...]] = Counter()

    def __enter__(self) -> "RowDraws":
        self._outside = sys._getframe(1).f_back
        return super().__enter__()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        recast = _RECAST.get(getattr(func, "__name__", ""))
        if recast is None or not result.ndim or len(result) != len(self._seeds):
            return result
        return result.copy_(recast(self._uniform(result), *args, **(kwargs or {})))

    def _uniform(self, like: Tensor) -> Tensor:
        frame: FrameType | None = sys._getframe(2)
        lines = []
        while frame is not None and frame is not self._outside:
            lines.append(frame.f_lineno)
            frame = frame.f_back
        self._visits[place := tuple(lines)] += 1
        draw = zlib.crc32(repr((place, self._visits[place])).encode())
        rows = _mix(_mix(self._seeds.to(like.device)) ^ draw)[:, None]
        bits = _mix(rows ^ _mix(torch.arange(1, like[0].numel() + 1, device=like.device)))
        return (((bits >> 9) + 0.5) / 2**23).float().view(like.shape)


def _mix(x: Tensor) -> Tensor:
    """A 32-bit hash, in int64."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & _MASK
    return x ^ (x >> 16)


def _integers(uniform: Tensor, *args: Any, low: int = 0, high: int = 0, **_: Any) -> Tensor:
    bounds = [arg for arg in args if isinstance(arg, int)]
    low, high = [low, *bounds, high][-2:] if high else [low, *bounds][-2:]
    return low + (uniform.double() * (high - low)).long()


_RECAST: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda uniform, *_, **__: uniform),
    **dict.fromkeys(("randn", "randn_like"), lambda uniform, *_, **__: torch.special.ndtri(uniform)),
    "normal": lambda uniform, mean=0.0, std=1.0, *_, **__: mean + std * torch.special.ndtri(uniform),
    "uniform_": lambda uniform, _, low=0.0, to=1.0, **named: torch.lerp(
        torch.full_like(uniform, named.get("from", low)), torch.full_like(uniform, to), uniform
    ),
    "randint": _integers,
}
"""From uniform numbers, and a function's own arguments, to its kind of draw."""
