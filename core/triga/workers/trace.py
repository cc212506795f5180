"""What a worker is doing and has done: the source of the trace, the busy shares and the deadlines."""

import inspect
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

from triga_envs.errors import RunError, exited

T = TypeVar("T")

MOST_SPANS = 5000
"""The most spans of one name in a worker's trace. Later ones still count as busy time."""
COLLECTED, LONGEST_EPISODE = "collected", "longest episode"
_ROWS: dict[str, Callable[[Sequence[Any]], int]] = {
    **dict.fromkeys(("step", "demonstrate", "supervise"), lambda arguments: len(arguments[0])),
    **dict.fromkeys(("act", "encode", "label", "score"), lambda arguments: len(arguments[1])),
    "train_step": lambda arguments: len(arguments[0].decisions),
}
"""How many decisions a call is about, for the methods of an environment, an engine and a trainer that do the work."""
_HELD_BY_PAUSE = ("act", "encode", "label", "score")


class Span(NamedTuple):
    """One call or phase in a worker's trace."""

    name: str
    track: int
    """Where the trace draws it. Spans that overlap are on different tracks."""
    start: float
    """When it began, in seconds since the epoch."""
    seconds: float
    rows: int = 0


class Heartbeat(NamedTuple):
    """What a worker reports of itself each time that the monitor asks."""

    clock: float
    busy: float
    """Seconds so far in which any span was open."""
    open: list[tuple[str, float]]
    """Each open span's name and age, the oldest first."""
    closed: list[Span]
    """The spans that have ended since the last heartbeat."""
    warnings: list[str]
    announcements: list[str]


class Tracer:
    """The record of what one worker is doing and has done."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._announcements: list[str] = []
        self._lock = threading.Lock()
        self._open: dict[int, tuple[str, float]] = {}
        self._closed: list[Span] = []
        self._counts: Counter[str] = Counter()
        self._busy, self._clock = 0.0, time.monotonic()
        self._epoch = time.time() - self._clock
        self._is_paused, self._resumed_at = False, 0.0
        """While an engine is paused, the requests that wait in it are neither work nor overdue."""

    @contextmanager
    def span(self, name: str, rows: int = 0) -> Iterator[None]:
        with self._lock:
            track, start = next(n for n in itertools.count() if n not in self._open), self._tick()
            self._open[track] = (name, start)
        try:
            yield
        finally:
            with self._lock:
                seconds = self._tick() - start
                del self._open[track]
                if name in ("pause", "resume"):
                    self._is_paused, self._resumed_at = name == "pause", self._clock
                self._counts[name] += 1
                if self._counts[name] <= MOST_SPANS:
                    self._closed.append(Span(name, track, self._epoch + start, seconds, rows))

    def note_rollout(self, decisions: int, longest: int) -> None:
        """Note how many decisions a step has collected, and how many its longest episode took."""
        for name, rows in ((COLLECTED, decisions), (LONGEST_EPISODE, longest)):
            with self.span(name, rows):
                pass

    def announce(self, text: str) -> None:
        with self._lock:
            self._announcements.append(text)

    def watch(self, target: T) -> T:
        """Return the target, with a span around each call of a method."""
        return cast(T, _Watched(target, self))

    def heartbeat(self) -> Heartbeat:
        with self._lock:
            now = self._tick()
            closed, self._closed, warnings, self.warnings = self._closed, [], self.warnings, []
            ages = [(name, now - max(start, self._resumed_at)) for name, start in self._at_work()]
            announcements, self._announcements = self._announcements, []
            return Heartbeat(now, self._busy, ages, closed, warnings, announcements)

    def _at_work(self) -> Iterator[tuple[str, float]]:
        return (span for span in self._open.values() if not (self._is_paused and span[0] in _HELD_BY_PAUSE))

    def _tick(self) -> float:
        now = time.monotonic()
        self._busy += now - self._clock if any(self._at_work()) else 0
        self._clock = now
        return now


class _Watched:
    def __init__(self, target: Any, tracer: Tracer) -> None:
        self._target, self._tracer = target, tracer

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with self._call(name, args):
                return await member(*args, **kwargs)

        def called(*args: Any, **kwargs: Any) -> Any:
            with self._call(name, args):
                return member(*args, **kwargs)

        if inspect.iscoroutinefunction(member):
            return awaited
        return called if inspect.ismethod(member) else member

    @contextmanager
    def _call(self, name: str, arguments: Sequence[Any]) -> Iterator[None]:
        """Put a span around one call, and turn a `sys.exit` inside it into an error.

        A user's policy or loss runs inside these calls, and must not end the process.
        """
        with self._tracer.span(name, _ROWS[name](arguments) if name in _ROWS else 0):
            try:
                yield
            except SystemExit as request:
                raise RunError(exited(f"code inside `{name}`", request)) from None
