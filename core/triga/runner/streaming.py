"""The pipeline under lag. Collectors take groups from one queue as their slots come free, and never wait for a step."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from triga.config import Config
from triga.ragged import Columns
from triga.results.folder import RunFolder
from triga.rollout.collector import Collector
from triga.rollout.stream import Ended
from triga.rollout.turn_log import assemble
from triga.runner import collection, resampling
from triga.runner.collection import Rollout, Store
from triga.runner.group_queue import ArrivalQueue, Cursor, GroupQueue, Selection
from triga.runner.pipeline import sample_of
from triga.workers.runtime import Runtime

T = TypeVar("T")


class StreamingPipeline:
    """The pipeline under lag, in which collectors take groups from a queue as their slots come free."""

    def __init__(self, config: Config, folder: RunFolder, runtime: Runtime, done: int, cursor: Cursor) -> None:
        self._config, self._folder, self._runtime, self._done = config, folder, runtime, done
        rounds = config.collecting.resample_rounds
        queue = ArrivalQueue if config.env.calls_policy else GroupQueue
        self._queue = queue(cursor, done, config.run.steps, config.rollout.groups, config.run.max_lag, rounds)
        self._schedule = collection.schedule_of(config, runtime.spec)
        self._free_slots = list(runtime.collector_slots)
        """For each collector. It is negative while episodes wait there for a slot."""
        self._collector_of: dict[int, int] = {}
        self._ended: dict[int, list[Ended]] = defaultdict(list)
        self._is_lending = False
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        for index in range(len(runtime.collectors)):
            self._in_background(self._listen(index))

    async def next(self) -> tuple[Rollout, Cursor]:
        self._queue.version = self._done
        self._issue()
        selection = await self._wait_for(self._queue.take)
        cursor = self._queue.cursor
        self._done += 1
        return await self._fetch(selection), cursor

    @asynccontextmanager
    async def lending_slots(self) -> AsyncIterator[None]:
        """The episodes under way run to their ends first, and are kept for a later training step."""
        if not self._config.env.calls_policy:  # Clients are never evaluated on.
            self._is_lending = True
            await self._wait_for(lambda: not self._queue.running or None)
        yield
        self._is_lending = False

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _wait_for(self, result: Callable[[], T | None]) -> T:
        """Let the collectors work until there is a result. If there is one already, the engines need not wake."""
        has_woken = False
        while not self._failure:
            if (found := result()) is not None:
                return found
            if has_woken:
                self._changed.clear()
                await self._changed.wait()
            else:
                await self._runtime.wake_engines()
                has_woken = True
        raise self._failure

    def _issue(self) -> None:
        """Give each group that may start to the collector with the most free slots."""
        group_size = self._config.rollout.group_size
        groups: dict[int, list[int]] = defaultdict(list)
        record: dict[int, dict[int, str]] = defaultdict(dict)
        while not self._is_lending and (most := max(self._free_slots)) > 0:
            step, place = self._queue.next_place
            if (group := self._queue.issue()) is None:
                break
            index = self._collector_of[group] = self._free_slots.index(most)
            self._free_slots[index] -= group_size
            groups[index].append(group)
            record[index] |= self._to_record(group, step, place)
        temperature = collection.temperature_of(self._config)
        for index, own in groups.items():
            episodes = self._schedule(collection.episode_numbers(own, group_size))
            self._in_background(self._runtime.collectors[index].call(_submit, episodes, temperature, record[index]))

    def _to_record(self, group: int, step: int, place: int) -> dict[int, str]:
        """Return a group's share of a step's sample, which takes one episode of each group before a second of any."""
        rollout = self._config.rollout
        if (sample := sample_of(self._config, self._folder, step)) is None:
            return {}
        members = len(range(place, sample.episodes, rollout.groups))
        return sample.paths(collection.episode_numbers([group], rollout.group_size)[:members])

    async def _listen(self, index: int) -> None:
        while True:
            for episode in await self._runtime.collectors[index].call(_news):
                self._free_slots[index] += 1
                self._ended[episode.group].append(episode)
                if len(self._ended[episode.group]) == self._config.rollout.group_size:
                    self._queue.finish(episode.group, is_flat=self._is_flat(episode.group))
            self._issue()
            self._changed.set()

    def _is_flat(self, group: int) -> bool:
        return len({episode.total_reward for episode in self._ended[group] if episode.is_sound}) <= 1

    async def _fetch(self, selection: Selection) -> Rollout:
        config, runtime = self._config, self._runtime
        by_collector: dict[int, list[int]] = defaultdict(list)
        for group in (*selection.groups, *selection.filtered):
            by_collector[self._collector_of.pop(group)].append(group)
            del self._ended[group]
        calls: list[Awaitable[Rollout]] = [
            runtime.collectors[index].call(
                _remove, runtime.store, collection.episode_numbers(own, config.rollout.group_size)
            )
            for index, own in by_collector.items()
        ]
        rollout = Rollout.concat(await asyncio.gather(*calls))
        if not config.collecting.resample_rounds:
            return rollout
        return replace(rollout, kept_groups=resampling.kept_groups(config, rollout.episodes))

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        def note_ending(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._failure = self._failure or task.exception()
                self._changed.set()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(note_ending)


async def _submit(
    collector: Collector, episodes: Columns, temperature: float | None, record: Mapping[int, str]
) -> None:
    """Queue some episodes. This and the functions below run in the collector's worker."""
    await collector.stream.submit(episodes, temperature, record)


async def _news(collector: Collector) -> list[Ended]:
    return await collector.stream.news()


async def _remove(collector: Collector, store: Store, numbers: Tensor) -> Rollout:
    """The batch is put together in a thread, so that the episodes under way go on meanwhile."""
    log, restarts = collector.stream.remove(numbers)
    return await asyncio.to_thread(lambda: collection.summarize(assemble(log), collector.spec, store, restarts))
