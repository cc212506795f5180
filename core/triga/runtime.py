"""The runner's view of its workers, wherever they live."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, TypeVar

from triga.collector import Collector
from triga.config import Config
from triga.engine import Engine
from triga.monitor import Monitor
from triga.training.protocol import Trainer
from triga.worker import Worker
from triga_envs import Spec

T = TypeVar("T")

Parcel = Callable[[], T]
"""A value that stays where it was made until someone calls for it."""


@dataclass
class Runtime:
    spec: Spec
    collectors: Sequence[Worker[Collector]]
    engines: Sequence[Worker[Engine]]
    trainers: Sequence[Worker[Trainer]]
    wrap: Callable[[T], Parcel[T]]
    """Called in a collector's worker."""
    transfer: Callable[[int], Awaitable[None]]
    monitor: Monitor
    sleepers: Collection[str] = ()
    asleep: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._queues = [asyncio.Lock() for _ in self.collectors]

    async def on_trainers(self, function: Callable[[Trainer], T]) -> T:
        await self._turn_to("trainer")
        return (await asyncio.gather(*(trainer.call(function) for trainer in self.trainers)))[0]

    async def on_collectors(self, functions: Sequence[Callable[[Collector], Any]]) -> list[Any]:
        """The first function on the first collector, and so on. A collector takes its calls in order."""

        async def queue(number: int) -> Any:
            async with self._queues[number]:
                return await self.collectors[number].call(functions[number])

        await self._turn_to("engine")
        return await asyncio.gather(*map(queue, range(len(functions))))

    async def publish(self, version: int) -> None:
        """Give every engine the trainer's weights, as this version."""
        if self.sleepers:
            await self.on_trainers(methodcaller("release"))
        await self._turn_to("trainer", "engine")
        await self.transfer(version)

    async def _turn_to(self, *awake: str) -> None:
        """Where roles take turns, the others leave the device before these come back to it."""
        before, self.asleep = self.asleep, set(self.sleepers) - set(awake)
        workers: dict[str, Sequence[Worker[Any]]] = {"engine": self.engines, "trainer": self.trainers}
        for method, roles in (("sleep", self.asleep - before), ("wake", before - self.asleep)):
            await asyncio.gather(*(worker.call(methodcaller(method)) for role in roles for worker in workers[role]))


Launcher = Callable[[Config], AbstractAsyncContextManager[Runtime]]
