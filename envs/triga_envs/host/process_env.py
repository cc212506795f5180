"""Simulators in child processes, behind the `Env` protocol. One that fails is replaced, and its episodes redone."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from triga_envs import machine
from triga_envs.errors import RunError
from triga_envs.host.child import Child, Crash, ProcessOptions, interpreter
from triga_envs.host.episode import Start
from triga_envs.host.rules import Rules
from triga_envs.host.worker import WorkerReply
from triga_envs.output import Nonessential
from triga_envs.protocol import Array, End, Obs, Packed, Spec, Starts, Step
from triga_envs.simulator import Simulator

log = logging.getLogger("triga.envs")

_RESTARTS = 3
"""The most restarts in a row for one episode. The count starts again when the episode gets further than before."""


@dataclass
class _ReplayLog:
    """What it takes to bring an open episode back: see `Slots.replay`."""

    start: Start
    digest: int
    chunks: list[np.ndarray | None] = field(default_factory=list)


class _ProcessSupervisor:
    """A contiguous run of slots, and whichever process holds them now."""

    spec: Spec

    def __init__(self, make: Callable[[], Simulator], rules: Rules, launch: ProcessOptions, slots: list[int]) -> None:
        self.slots, self.restarts = slots, 0
        self._make, self._rules, self._launch = make, rules, launch
        self.child: Child | None = None
        self._replay_logs: dict[int, _ReplayLog] = {}
        # For each slot that is failing: how often it has, and the most chunks that its episode has lasted.
        self._failures: Counter[int] = Counter()
        self._furthest: Counter[int] = Counter()
        self._records_videos = True

    async def start(self) -> WorkerReply:
        self.child = Child(self._launch)
        reply = await self.child.call("start", self._make, self._rules, self.slots)
        self.spec = reply.value
        return reply

    async def call(self, method: str, slots: np.ndarray, *args: Any) -> WorkerReply:
        starts = Start.each(slots, args[0]) if method == "reset" else {}
        for slot in starts:
            self._replay_logs.pop(slot, None)
        while True:
            if starts and not self._records_videos:
                args = (args[0]._replace(record={}),)
            try:
                reply = await (self.child or await self._restart()).call(method, slots, *args)
                break
            except Crash as crash:
                await self._record_crash(
                    crash, {slot: replay_log.start for slot, replay_log in self._replay_logs.items()} | starts
                )
        if starts:
            self._replay_logs |= {
                slot: _ReplayLog(starts[slot], d) for slot, d in zip(starts, reply.digests, strict=True)
            }
        elif method == "step":
            self._log_chunks(slots, list(args[0]), reply.value.end, reply.digests)
        elif method == "supervise":
            (chunks, takes_over), (labels, step) = args, reply.value
            self._log_chunks(slots, list(np.where(takes_over[:, None, None], labels, chunks)), step.end, reply.digests)
        else:
            self._log_chunks(slots, [None] * len(slots), reply.value[1].end, reply.digests)
        return reply

    async def close(self) -> None:
        child, self.child = self.child, None
        if child:
            await child.close()

    def _log_chunks(self, slots: np.ndarray, chunks: list, ends: np.ndarray, digests: list[int]) -> None:
        for slot, chunk, end, digest in zip(slots.tolist(), chunks, ends.tolist(), digests, strict=True):
            replay_log = self._replay_logs[slot] if end == End.OPEN else self._replay_logs.pop(slot)
            replay_log.chunks.append(chunk)
            replay_log.digest = digest
            if slot in self._failures and end != End.LOST and (end or len(replay_log.chunks) > self._furthest[slot]):
                del self._failures[slot], self._furthest[slot]

    async def _restart(self) -> Child:
        await self.start()
        assert self.child
        for slot, replay_log in self._replay_logs.items():
            start = replay_log.start if self._records_videos else replay_log.start._replace(path=None)
            await self.child.call("replay", slot, start, replay_log.chunks, replay_log.digest)
        return self.child

    async def _record_crash(self, crash: Crash, episodes: dict[int, Start]) -> None:
        assert self.child
        pid = self.child.pid
        await self.close()
        slot = crash.slot if crash.slot in episodes else min(episodes)
        self._failures[slot] += 1
        self._furthest[slot] = max(
            self._furthest[slot], len(self._replay_logs[slot].chunks) if slot in self._replay_logs else 0
        )
        episode = f"{self.spec.tasks[episodes[slot].task]} with seed {episodes[slot].seed}"
        if self._failures[slot] > _RESTARTS:
            raise RunError(f"the simulator failed {self._failures[slot]} times in a row on {episode}. It {crash}")
        self.restarts += 1
        log.warning(f"simulator process {pid}, on {episode}, {crash.what}. Restarting it, and redoing its episodes.")
        if (
            self._failures[slot] > 1
            and self._records_videos
            and episodes[slot].path
            and not self._rules.keeps_trajectories
        ):
            self._records_videos = False
            log.warning(
                "that episode was being recorded, which may be the cause. Its process will make no more videos."
            )


class ProcessEnv:
    """An `Env` whose slots are spread over child processes that step at the same time."""

    spec: Spec

    def __init__(self, supervisors: Sequence[_ProcessSupervisor]) -> None:
        self._supervisors = supervisors
        self._warned: set[str] = set()
        self._videos = Nonessential("a video could not be written")

    @classmethod
    async def start(
        cls,
        make: Callable[[], Simulator],
        rules: Rules,
        slots: int,
        processes: int,
        launch: ProcessOptions | None = None,
    ) -> "ProcessEnv":
        """Start the simulators' processes. `make` is pickled, and called in a child once for each slot."""
        launch = launch or ProcessOptions()
        if launch.python:
            launch = replace(launch, python=await asyncio.to_thread(interpreter, launch.python))
        shares = np.array_split(np.arange(slots), min(slots, processes))
        # Woken together, children tend to queue on their parent's core. With one for each core, each gets its own.
        cores: Sequence[int | None] = sorted(machine.cores())
        cores = cores if len(cores) == len(shares) else [None] * len(shares)
        pairs = zip(cores, shares, strict=True)
        env = cls(
            [_ProcessSupervisor(make, rules, replace(launch, core=core), share.tolist()) for core, share in pairs]
        )
        try:
            env.spec, *_ = await env._gather([supervisor.start() for supervisor in env._supervisors])
        except BaseException as error:
            await env.close()
            if isinstance(error, Crash):
                raise RunError(f"the simulator could not start. It {error}") from None
            raise
        env.spec = replace(env.spec, partitions=[range(share[0], share[-1] + 1) for share in shares])
        return env

    @property
    def restarts(self) -> int:
        return sum(supervisor.restarts for supervisor in self._supervisors)

    @property
    def pids(self) -> list[int]:
        return [supervisor.child.pid for supervisor in self._supervisors if supervisor.child]

    async def reset(self, slots: Array, starts: Starts) -> Obs:
        return await self._call(
            "reset", slots, lambda at: [starts._replace(task=starts.task[at], seed=starts.seed[at])]
        )

    async def step(self, slots: Array, chunks: Array) -> Step:
        return await self._call("step", slots, lambda at: [chunks[at]])

    async def demonstrate(self, slots: Array) -> tuple[Array, Step]:
        return await self._call("demonstrate", slots, lambda at: [])

    async def supervise(self, slots: Array, chunks: Array, takes_over: Array) -> tuple[Array, Step]:
        return await self._call("supervise", slots, lambda at: [chunks[at], takes_over[at]])

    async def close(self) -> None:
        await asyncio.gather(*(supervisor.close() for supervisor in self._supervisors))

    async def _call(self, method: str, slots: Array, arguments: Callable[[np.ndarray], list]) -> Any:
        shares = [
            (supervisor, (slots >= supervisor.slots[0]) & (slots <= supervisor.slots[-1]))
            for supervisor in self._supervisors
        ]
        return _join(await self._gather([k.call(method, slots[at], *arguments(at)) for k, at in shares if at.any()]))

    async def _gather(self, calls: list) -> list:
        """Await the calls, log their warnings, write their videos, and return their values.

        If one fails, the others are cancelled and awaited before its error is raised.
        """
        tasks = [asyncio.ensure_future(call) for call in calls]
        try:
            replies = await asyncio.gather(*tasks)
        except BaseException:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            raise
        for reply in replies:
            for warning in set(reply.warnings) - self._warned:
                self._warned.add(warning)
                log.warning(warning)
            for video in reply.videos:
                with self._videos.attempt():
                    await asyncio.to_thread(video.write)
            for trajectory in reply.trajectories:
                await asyncio.to_thread(trajectory.write)
        return [reply.value for reply in replies]


def _join(parts: Sequence[Any]) -> Any:
    """Concatenate the arrays of replies that have the same structure. An observation with no rows is empty."""
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    if isinstance(first, Step):
        parts = _with_same_measures(parts)
    if isinstance(first, dict):
        parts = [part for part in parts if part]
        return {key: _join([part[key] for part in parts]) for key in (parts[0] if parts else ())}
    if isinstance(first, tuple):
        fields = [_join(field) for field in zip(*parts, strict=True)]
        return type(first)(*fields) if isinstance(first, Step | Packed) else tuple(fields)
    return np.concatenate(parts)


def _with_same_measures(steps: Sequence[Step]) -> Sequence[Step]:
    """Give each step NaNs for the measures that only others have."""
    names = dict.fromkeys(name for step in steps for name in step.measures)
    if all(len(step.measures) == len(names) for step in steps):
        return steps
    return [
        step._replace(measures={name: step.measures.get(name, np.full(len(step.end), np.nan)) for name in names})
        for step in steps
    ]
