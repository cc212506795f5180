"""The clock that both sides are timed with. This file runs in both venvs."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch

from gpu.workload import Call

Inputs = TypeVar("Inputs")


class Timings(NamedTuple):
    """The seconds of each timed call, and the decisions or tokens that it got through."""

    seconds: list[float]
    amounts: list[int]


def now() -> float:
    """Return the time in seconds, once the GPU has finished its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_calls(calls: Sequence[Call], prepare: Callable[[Call], Inputs], work: Callable[[Inputs], int]) -> Timings:
    """Time `work`, which returns how much it did, on inputs that `prepare` makes off the clock."""
    timings = Timings([], [])
    for call in calls:
        inputs = prepare(call)
        started = now()
        amount = work(inputs)
        _record(timings, call, now() - started, amount)
    return timings


def from_steps(calls: Sequence[Call], step_seconds: Iterable[float]) -> Timings:
    """Return the timings of a training run that took one step for each call."""
    timings = Timings([], [])
    for call, seconds in zip(calls, step_seconds, strict=True):
        _record(timings, call, seconds, 1)
    return timings


def _record(timings: Timings, call: Call, seconds: float, amount: int) -> None:
    kind = "warm-up" if call.is_warmup else "timed"
    print(f"Call {call.number} ({kind}) took {seconds:.4f} s for an amount of {amount}.")
    if not call.is_warmup:
        timings.seconds.append(seconds)
        timings.amounts.append(amount)
