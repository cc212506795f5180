"""Moving weights from trainer ranks to engines in other processes, one packed bucket at a time.

A call tells an engine what the next bucket holds. The bytes come by broadcast, or on a shared GPU by CUDA IPC.
"""

import asyncio
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from triga.device import Compute, lend
from triga.engine import Engine
from triga.training.protocol import Trainer
from triga.weights import Bucket, Layout, byte_sizes, pack, unpack
from triga.worker import Worker


@dataclass(frozen=True)
class Broadcast:
    """A `side_group` whose first member is the trainer's rank."""

    group: Any
    device: torch.device

    def run(self, packed: Tensor) -> None:
        self.group.broadcast(packed.to(self.device), 0).wait()


@dataclass
class Receiver:
    """In an engine's worker."""

    engine: Engine
    compute: Compute
    broadcast: Broadcast | None = None
    _inbox: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)

    async def load(self, version: int) -> None:
        await self.engine.load(self._buckets(), version)

    async def deliver(self, layout: Layout | None, borrow: Callable[[], Tensor] | None = None) -> None:
        """Returns once the bucket's memory is no longer needed. No `layout` ends the version."""
        taken: Future[None] = Future()
        self._inbox.put((layout, borrow, taken))
        await asyncio.wrap_future(taken)

    def _buckets(self) -> Iterator[Bucket]:
        while True:
            layout, borrow, taken = self._inbox.get()
            if layout is None:
                return taken.set_result(None)
            bucket = unpack(layout, self._receive(layout) if borrow is None else borrow())
            yield bucket
            self.compute.synchronize()
            bucket.clear()
            taken.set_result(None)

    def _receive(self, layout: Layout) -> Tensor:
        assert self.broadcast
        packed = torch.empty(sum(byte_sizes(layout)), dtype=torch.uint8, device=self.broadcast.device)
        self.broadcast.run(packed)
        return packed


@dataclass(frozen=True)
class Sender:
    """In a trainer's worker. Every rank sends, for gathering a bucket takes them all."""

    trainer: Trainer
    neighbours: Sequence[Worker[Receiver]]
    """On this rank's GPU."""
    listeners: Sequence[Worker[Receiver]]
    broadcasts: Sequence[Broadcast]
    loop: asyncio.AbstractEventLoop

    def send(self) -> None:
        """Blocks, and so is for another thread than the loop's."""
        for bucket in self.trainer.weights():
            if self.neighbours or self.listeners:
                self._send(*pack(bucket))
            bucket.clear()  # before the next is gathered
        for call in [self._deliver(receiver, None) for receiver in (*self.neighbours, *self.listeners)]:
            call.result()

    def _send(self, layout: Layout, packed: Tensor) -> None:
        calls = [self._deliver(receiver, layout, lend(packed)) for receiver in self.neighbours]
        calls += [self._deliver(receiver, layout) for receiver in self.listeners]
        for broadcast in self.broadcasts:
            broadcast.run(packed)
        for call in calls:
            call.result()

    def _deliver(self, receiver: Worker[Receiver], *arguments: Any) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(receiver.call(methodcaller("deliver", *arguments)), self.loop)
