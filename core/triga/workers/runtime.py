"""The runner's view of its workers, wherever they live."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Concatenate, TypeVar

from triga import perf
from triga.batch import Batch
from triga.config import Config
from triga.rollout.collector import Collector
from triga.rollout.engine import Engine
from triga.training.protocol import Trainer
from triga.workers.handle import P, Worker
from triga.workers.monitor import Monitor
from triga_envs import Spec

T = TypeVar("T")

ObjectRef = Callable[[], T]
"""A value that stays where it was made until someone calls for it."""


@dataclass(frozen=True)
class EvalSet:
    """One evaluation: the run's own, whose name is empty, or one of `eval.sets`."""

    name: str
    config: Config
    spec: Spec
    collectors: Sequence[Worker[Collector]] = ()
    """Those of its own environments. There are none if it uses the run's."""

    def place(self, stem: str) -> str:
        """Return where its file lies under a run's `eval/`, and its recordings under `episodes/`."""
        return f"{self.name}/{stem}" if self.name else stem


@dataclass
class Runtime:
    """All of a run's workers, as the runner calls them, wakes them and gives them weights."""

    spec: Spec
    collectors: Sequence[Worker[Collector]]
    collector_slots: Sequence[int]
    engines: Sequence[Worker[Engine]]
    trainers: Sequence[Worker[Trainer]]
    put: Callable[[T], ObjectRef[T]]
    """Stores a value in the worker that calls it, as `ray.put` does."""
    store: Callable[[Batch], Batch]
    """Leaves a batch's large columns with the worker that calls it, if the trainer is in another."""
    transfer: Callable[[int], Awaitable[None]]
    """Copies the trainer's weights to every engine, as this version."""
    monitor: Monitor
    takes_turns: bool = False
    """Whether the engines pause while the trainer works."""
    sleepers: Collection[str] = ()
    """The roles that share a GPU, and so leave it during each other's phase."""
    asleep: set[str] = field(default_factory=set)
    reserved_bytes: float = 0
    """The GPU memory that the trainer must leave free, for collecting in its own process."""
    eval_sets: Sequence[EvalSet] = ()
    teachers: Sequence[Worker[Engine]] = ()
    """Only collectors ask them anything. They work, pause and sleep in the same phases as the engines."""

    def __post_init__(self) -> None:
        self._queues = [asyncio.Lock() for _ in self.collectors]
        self._engines_paused = False

    async def on_trainers(
        self, method: Callable[Concatenate[Trainer, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Wake the trainer, call a method on every rank, and return rank 0's result."""
        await self.wake_trainers()
        return await self.on_trainers_without_waking(method, *args, **kwargs)

    async def on_batch(
        self, method: Callable[Concatenate[Trainer, Batch, P], T], batch: Batch, /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call a method of the trainer with a batch, which is serialised only once however many ranks there are."""
        return await self.on_trainers(_call_with_batch, method.__name__, self.put(batch), args, kwargs)

    async def wake_trainers(self) -> None:
        await self._wake_only("trainer")

    async def on_trainers_without_waking(
        self, method: Callable[Concatenate[Trainer, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call a method on every rank, even while it sleeps.

        No other role is involved, so it works after an engine has died.
        """
        results = await asyncio.gather(*(trainer.call(method, *args, **kwargs) for trainer in self.trainers))
        return results[0]

    async def wake_engines(self) -> None:
        """Wake the engines, and offload any role that takes turns with them. Call it before collecting."""
        await self._wake_only("engine", "teacher")
        if self._engines_paused:
            self._engines_paused = False
            await asyncio.gather(*(engine.call(Engine.resume) for engine in (*self.engines, *self.teachers)))

    async def on_collector(
        self, index: int, method: Callable[Concatenate[Collector, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Any:
        """Call a method on one collector, which takes its calls in order."""
        async with self._queues[index]:
            return await self.collectors[index].call(method, *args, **kwargs)

    async def usage(self) -> tuple[list[perf.Usage], list[perf.Usage]]:
        """Read the counters of the trainer's ranks and of the engines. It wakes nobody."""
        readings = await asyncio.gather(*(worker.call(perf.read_usage) for worker in (*self.trainers, *self.engines)))
        return readings[: len(self.trainers)], readings[len(self.trainers) :]

    async def publish(self, version: int) -> None:
        """Give every engine the trainer's weights, as this version."""
        if self.sleepers:
            await self.on_trainers(Trainer.release)
        await self._wake_only("trainer", "engine")
        await self.transfer(version)

    async def _wake_only(self, *awake: str) -> None:
        """Wake these roles. Where roles take turns, the others leave the device before these come back to it."""
        if self.takes_turns and "trainer" in awake and not self._engines_paused:
            self._engines_paused = True
            await asyncio.gather(*(engine.call(Engine.pause) for engine in (*self.engines, *self.teachers)))
        before, self.asleep = self.asleep, set(self.sleepers) - set(awake)
        leaving, returning = self.asleep - before, before - self.asleep
        await asyncio.gather(
            *(engine.call(Engine.sleep) for engine in self.engines if "engine" in leaving),
            *(teacher.call(Engine.sleep) for teacher in self.teachers if "teacher" in leaving),
            *(trainer.call(Trainer.sleep) for trainer in self.trainers if "trainer" in leaving),
        )
        await asyncio.gather(
            *(engine.call(Engine.wake) for engine in self.engines if "engine" in returning),
            *(teacher.call(Engine.wake) for teacher in self.teachers if "teacher" in returning),
            *(trainer.call(Trainer.wake) for trainer in self.trainers if "trainer" in returning),
        )


def _call_with_batch(trainer: Trainer, method: str, batch: ObjectRef[Batch], args: Any, kwargs: Any) -> Any:
    return getattr(trainer, method)(batch(), *args, **kwargs)


Launcher = Callable[[Config], AbstractAsyncContextManager[Runtime]]
