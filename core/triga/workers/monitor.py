"""Taking the workers' heartbeats: to hold them to their deadlines, write their trace, and say how busy they are."""

import asyncio
import json
import logging
import os
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from triga.cluster.placement import Cluster
from triga.config import RunConfig
from triga.results import progress
from triga.task_group import task_group
from triga.workers.trace import Heartbeat, Tracer
from triga_envs.errors import Fault

log = logging.getLogger(__name__)

_PERIOD_S = 0.5
_STARTING_PATIENCE = 10
"""Loading a library from a cold network disk can hold Python's lock for minutes."""


class Monitor:
    """What takes the workers' heartbeats, holds them to their deadlines and writes their trace.

    `workers` are named like "trainer 0". The runner's own phases go to `tracer`.
    """

    def __init__(
        self,
        config: RunConfig,
        workers: Mapping[str, Callable[[], Awaitable[Heartbeat]]],
        cluster: Cluster | None = None,
    ) -> None:
        self._config, self._workers = config, workers
        self.tracer = Tracer()
        self._ids = {name: number for number, name in enumerate(["runner", *workers], 1)}
        self._events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": n, "args": {"name": w}} for w, n in self._ids.items()
        ]
        if cluster:  # The runner's entry has it, for `triga plan RUN`.
            self._events[0]["args"]["cluster"] = asdict(cluster)
        self._latest: dict[str, Heartbeat] = {}
        self._measured: dict[str, Heartbeat] = {}
        self._warned: set[str] = set()
        self._silent: dict[str, Fault] = {}

    @asynccontextmanager
    async def watching(self, role: str = "") -> AsyncIterator[None]:
        """Interrupt the body with a `Fault` if a worker dies or misses a deadline. With a `role`, only its workers."""
        names = [name for name in self._workers if name.startswith(role)]
        for name in self._silent.keys() & set(names):
            raise self._silent[name]
        async with task_group() as group:
            watchers = [group.create_task(self._watch(name)) for name in names]
            yield
            for watcher in watchers:
                watcher.cancel()

    async def busy(self) -> dict[str, float]:
        """Return the share of the time since the last call that each role's workers spent inside a call."""
        heartbeats = dict(zip(self._workers, await asyncio.gather(*map(self._take, self._workers)), strict=True))
        shares: dict[str, list[float]] = {}
        for name, before in self._measured.items():
            share = (heartbeats[name].busy - before.busy) / (heartbeats[name].clock - before.clock)
            shares.setdefault(name.split()[0], []).append(share)
        self._measured = heartbeats
        return {f"perf/{role}_busy": round(statistics.fmean(values), 4) for role, values in shares.items()}

    def write_trace(self, path: Path) -> None:
        """Add the new spans to a JSON list in Chrome's trace format, which Perfetto opens."""
        self._absorb("runner", self.tracer.heartbeat())
        lines, self._events = ",\n".join(map(json.dumps, self._events)).encode(), []
        if not lines:
            return
        with path.open("r+b" if path.exists() else "w+b") as file:
            # Go on after the last whole event, which is not at the end if a write was killed.
            tail = file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            end = max((text := file.read()).rfind(b"},\n"), text.rfind(b"}\n]"))
            file.seek(0 if end < 0 else tail + end + 1)
            file.write((b"[\n" if end < 0 else b",\n") + lines + b"\n]\n")
            file.truncate()

    async def _watch(self, name: str) -> None:
        while True:
            # Silence is counted in waits, so that a pause of this process is not held against the worker.
            asked, silence = asyncio.ensure_future(self._take(name)), 0.0
            try:
                while not (await asyncio.wait([asked], timeout=_PERIOD_S))[0]:
                    silence += _PERIOD_S
                    if silence > self._config.silence_s * (1 if self._measured else _STARTING_PATIENCE):
                        self._silent[name] = self._missed(
                            f"{name} has not answered for {silence:.0f} s (run.silence_s)."
                        )
                        raise self._silent[name]
            finally:
                asked.cancel()
            for call, age in asked.result().open:
                if age > self._config.timeout_s:
                    raise self._missed(f"{name} has been in {call} for {age:.0f} s (run.timeout_s).")
            await asyncio.sleep(_PERIOD_S)

    async def _take(self, name: str) -> Heartbeat:
        heartbeat = self._latest[name] = await self._workers[name]()
        self._absorb(name, heartbeat)
        return heartbeat

    def _absorb(self, name: str, heartbeat: Heartbeat) -> None:
        for span in heartbeat.closed:
            times = {"ts": round(span.start * 1e6), "dur": round(span.seconds * 1e6)}
            event = {"ph": "X", "name": span.name, "pid": self._ids[name], "tid": span.track, **times}
            self._events.append(event | {"args": {"rows": span.rows}} if span.rows else event)
        for text in heartbeat.announcements:
            if text not in self._warned:
                self._warned.add(text)
                progress.say(text)
        for warning in heartbeat.warnings:
            if warning not in self._warned:  # the workers of a role all say the same
                self._warned.add(warning)
                log.warning(warning)

    def _missed(self, deadline: str) -> Fault:
        doing: dict[str, list[str]] = {}
        for name, heartbeat in sorted(self._latest.items(), key=lambda item: self._ids[item[0]]):
            doing.setdefault(f"in {heartbeat.open[-1][0]}" if heartbeat.open else "between calls", []).append(name)
        lines = [
            f"  {what}: {', '.join(names[:8])}{f' and {len(names) - 8} more' if names[8:] else ''}"
            for what, names in doing.items()
        ]
        return Fault("\n".join([f"{deadline} When last heard from, the workers were", *lines]))
