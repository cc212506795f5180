"""Where a step's data comes from. Without lag, or under a horizon, batches are collected whole and in order."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from triga.config import Config
from triga.results.folder import TRAINING_SAMPLES, RunFolder
from triga.rollout.collector import Sample
from triga.runner import collection
from triga.runner.collection import Rollout
from triga.runner.group_queue import Cursor
from triga.workers.runtime import Runtime


class Pipeline(Protocol):
    """What gives the runner each step's data."""

    async def next(self) -> tuple[Rollout, Cursor]:
        """Return the next step's data, and the cursor after it. The last step's weights must have been published."""
        ...

    def lending_slots(self) -> AbstractAsyncContextManager[None]:
        """Let the body, an evaluation, use the run's own environments."""
        ...

    def close(self) -> None:
        """Drop what was collected ahead, and any error in it."""
        ...


class OrderedPipeline:
    """The pipeline that collects whole batches, in an order that does not depend on timing.

    Under a horizon every batch takes as many turns, so it can be collected up to `run.max_lag` steps ahead.

    `done` is the number of finished steps.
    """

    def __init__(self, config: Config, folder: RunFolder, runtime: Runtime, done: int, cursor: Cursor) -> None:
        self._config, self._folder, self._runtime = config, folder, runtime
        self._done, self._cursor = done, cursor
        self._pending: deque[asyncio.Task[tuple[Rollout, Cursor]]] = deque()

    async def next(self) -> tuple[Rollout, Cursor]:
        """No batch is issued at any other time, so none can be collected by weights more than `max_lag` behind."""
        config = self._config
        ahead = 0 if self._runtime.takes_turns else config.run.max_lag
        while len(self._pending) < min(ahead + 1, config.run.steps - self._done):
            sample = sample_of(config, self._folder, self._done + len(self._pending) + 1)
            self._pending.append(asyncio.create_task(collection.gather(config, self._runtime, self._cursor, sample)))
        collected, self._cursor = await self._pending.popleft()
        self._done += 1
        return collected, self._cursor

    @asynccontextmanager
    async def lending_slots(self) -> AsyncIterator[None]:
        yield  # A collector takes its calls in order.

    def close(self) -> None:
        for task in self._pending:
            task.cancel()
        asyncio.gather(*self._pending, return_exceptions=True)


def sample_of(config: Config, folder: RunFolder, step: int) -> Sample | None:
    """Return which of this step's episodes are to be kept. Recorded demonstrations are on disk already."""
    every = config.run.eval_every
    usual = config.eval.record if every and config.env.rewarded else 0
    count = usual if config.rollout.record is None else config.rollout.record
    if count and (step in (1, config.run.steps) or (every and step % every == 0)):
        return Sample(count, folder.recordings(f"{TRAINING_SAMPLES}/step_{step}").resolve())
    return None
