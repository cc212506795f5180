"""Keeping collection up to `run.max_lag` batches ahead of training. Batches come out in the order issued."""

import asyncio
from collections import deque

from triga.config import Config
from triga.rollout.collector import Sample
from triga.run.folder import TRAINING_SAMPLES, RunFolder
from triga.runner import collection
from triga.runner.collection import Rollout
from triga.runtime.workers import Runtime


class Pipeline:
    """Collects batches up to `run.max_lag` steps ahead of the trainer.

    `done` is the number of finished steps, and `issued` the number of groups that they drew from the schedule.
    """

    def __init__(self, config: Config, folder: RunFolder, runtime: Runtime, done: int, issued: int) -> None:
        self._folder = folder
        self._config, self._runtime, self._done, self._issued = config, runtime, done, issued
        self._pending: deque[asyncio.Task[tuple[Rollout, int]]] = deque()

    async def next(self) -> tuple[Rollout, int]:
        """Return the next step's data, and the groups drawn up to its end. The last step's weights must be published.

        No batch is issued at any other time, so none can be collected by weights more than `max_lag` behind.
        """
        run, groups = self._config.run, 0 if self._config.rollout.horizon else self._config.rollout.groups
        while len(self._pending) < min(run.max_lag + 1, run.steps - self._done):
            before = self._pending[-1] if self._pending else None
            ahead = len(self._pending)
            gathering = self._gather(before, self._done + ahead + 1, self._issued + ahead * groups)
            self._pending.append(asyncio.create_task(gathering))
        collected, self._issued = await self._pending.popleft()
        self._done += 1
        return collected, self._issued

    async def _gather(
        self, before: asyncio.Task[tuple[Rollout, int]] | None, step: int, issued: int
    ) -> tuple[Rollout, int]:
        if before and self._config.algorithm.resamples:  # only then does a batch's start depend on the one before
            _, issued = await before
        return await collection.gather(self._config, self._runtime, issued, self._sample(step))

    def _sample(self, step: int) -> Sample | None:
        """Return which of this step's episodes are to be kept. Recorded demonstrations are on disk already."""
        config, every = self._config, self._config.run.eval_every
        usual = config.eval.record if every and config.env.rewarded else 0
        count = usual if config.rollout.record is None else config.rollout.record
        if count and (step in (1, config.run.steps) or (every and step % every == 0)):
            return Sample(count, self._folder.recordings(f"{TRAINING_SAMPLES}/step_{step}").resolve())
        return None

    def close(self) -> None:
        """Drop what was collected ahead, and any error in it."""
        for task in self._pending:
            task.cancel()
        asyncio.gather(*self._pending, return_exceptions=True)
