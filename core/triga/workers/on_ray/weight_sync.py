"""Moving weights from trainer ranks to engines in other processes, one packed bucket at a time.

A call tells an engine what the next bucket holds. The bytes come by broadcast, or on a shared GPU by CUDA IPC.
"""

import asyncio
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from triga.device import Compute, ipc_handle
from triga.rollout.engine import Engine
from triga.training.protocol import Trainer
from triga.weights import Bucket, Layout, byte_sizes, pack, unpack
from triga.workers.handle import Worker


@dataclass(frozen=True)
class Broadcast:
    """A `side_group` whose first member is the trainer's rank."""

    group: Any
    device: torch.device

    def run(self, packed: Tensor) -> None:
        self.group.broadcast(packed.to(self.device), 0).wait()


@dataclass
class Receiver:
    """The end of weight sync that takes new weights in an engine's worker, and loads them into the engine."""

    engine: Engine
    compute: Compute
    broadcast: Broadcast | None = None
    _inbox: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)

    async def load(self, version: int) -> None:
        await self.engine.load(self._buckets(), version)

    async def deliver(self, layout: Layout | None, open_ipc_handle: Callable[[], Tensor] | None = None) -> None:
        """Hand the engine one bucket, and return once its memory is free again. A `layout` of None ends the version."""
        taken: Future[None] = Future()
        self._inbox.put((layout, open_ipc_handle, taken))
        await asyncio.wrap_future(taken)

    def _buckets(self) -> Iterator[Bucket]:
        while True:
            layout, open_ipc_handle, taken = self._inbox.get()
            if layout is None:
                return taken.set_result(None)
            bucket = unpack(layout, self._receive(layout) if open_ipc_handle is None else open_ipc_handle())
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
    """The end of weight sync that sends the weights from a trainer's worker.

    Every rank has one, because gathering a bucket takes them all.
    """

    trainer: Trainer
    ipc_receivers: Sequence[Worker[Receiver]]
    """The receivers on this rank's own GPU, which get the weights by CUDA IPC."""
    broadcast_receivers: Sequence[Worker[Receiver]]
    broadcasts: Sequence[Broadcast]
    loop: asyncio.AbstractEventLoop

    def send(self) -> None:
        """Send all the weights, a bucket at a time. It blocks, so it must not run in the event loop's thread."""
        for bucket in self.trainer.weights():
            if self.ipc_receivers or self.broadcast_receivers:
                self._send(*pack(bucket))
            bucket.clear()  # before the next is gathered
        for call in [self._deliver(receiver, None) for receiver in (*self.ipc_receivers, *self.broadcast_receivers)]:
            call.result()

    def _send(self, layout: Layout, packed: Tensor) -> None:
        calls = [self._deliver(receiver, layout, ipc_handle(packed)) for receiver in self.ipc_receivers]
        calls += [self._deliver(receiver, layout) for receiver in self.broadcast_receivers]
        for broadcast in self.broadcasts:
            broadcast.run(packed)
        for call in calls:
            call.result()

    def _deliver(self, receiver: Worker[Receiver], *arguments: Any) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(receiver.call(Receiver.deliver, *arguments), self.loop)
