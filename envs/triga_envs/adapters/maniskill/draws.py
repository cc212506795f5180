"""Starts that depend on each episode's own seed, where ManiSkill draws all of a reset's rows from one generator."""

import dis
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MASK = 2**32 - 1


class RowDraws(TorchFunctionMode):
    """A context in which each episode's start depends only on its own seed.

    Inside it, a draw of torch's with a row for each seed takes each row from that seed alone.

    A draw is told apart by the place that makes it, and not by a count of all draws, so a loop that goes on for the
    sake of one row does not shift what the others draw afterwards. A place is the chain of calls that led to the draw,
    each known by its function's name and its rank among that function's calls. So no line number matters.
    """

    def __init__(self, seeds: Tensor) -> None:
        super().__init__()
        self._seeds = seeds
        self._visits: Counter[tuple[tuple[str, int], ...]] = Counter()

    def __enter__(self) -> "RowDraws":
        self._outside = sys._getframe(1).f_back
        return super().__enter__()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        recast = _RECAST.get(getattr(func, "__name__", ""))
        if recast is None or not result.ndim or len(result) != len(self._seeds):
            return result
        return result.copy_(recast(self._uniform(result), *args, **(kwargs or {})))

    def _place(self, frame: FrameType | None) -> tuple[tuple[str, int], ...]:
        calls = []
        while frame is not None and frame is not self._outside:
            if not frame.f_globals.get("__name__", "").startswith("triga_envs."):
                calls.append((frame.f_code.co_name, _rank_of_call(frame.f_code, frame.f_lasti)))
            frame = frame.f_back
        return tuple(calls)

    def _uniform(self, like: Tensor) -> Tensor:
        place = self._place(sys._getframe(2))
        self._visits[place] += 1
        draw = zlib.crc32(repr((place, self._visits[place])).encode())
        rows = _mix(_mix(self._seeds.to(like.device)) ^ draw)[:, None]
        bits = _mix(rows ^ _mix(torch.arange(1, like[0].numel() + 1, device=like.device)))
        return (((bits >> 9) + 0.5) / 2**23).float().view(like.shape)


@lru_cache(4096)
def _rank_of_call(code: CodeType, offset: int) -> int:
    """Count the calls in a function's source that come before the one at this offset of its bytecode."""
    positions = [tuple(part or 0 for part in position) for position in code.co_positions()]  # one for each two bytes
    calls = {positions[each.offset // 2] for each in dis.get_instructions(code) if each.opname.startswith("CALL")}
    return sum(position < positions[offset // 2] for position in calls)


def _mix(x: Tensor) -> Tensor:
    """Hash each number to 32 bits, in int64 arithmetic."""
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
"""For each random function, how uniform numbers and its own arguments become its kind of draw."""
