"""A collector drives one environment against an engine, and turns what happens into a batch."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from triga.batch import Batch
from triga.config.algorithm import Collecting
from triga.ragged import Columns, concat, move, offsets_of, size, take
from triga.rollout.engine import Engine
from triga.rollout.live_episodes import Acting, LiveEpisodes
from triga.rollout.sources import Schedule, SlotSequences, WaitingEpisodes
from triga.rollout.stream import EpisodeStream
from triga.rollout.teacher import Teacher
from triga.rollout.turn_log import TurnLog, assemble
from triga.task_group import task_group
from triga_envs import Env, Spec

State = tuple[Columns, Columns]
"""The episodes in flight, as two tables that concatenate across collectors: slots, and their chunks so far."""


class Sample(NamedTuple):
    """A request to keep some training episodes as videos or transcripts."""

    episodes: int
    folder: Path

    def paths(self, numbers: Tensor) -> dict[int, str]:
        """Return where the first of these episodes are to be written."""
        return {number: str(self.folder / f"episode_{number}") for number in numbers[: self.episodes].tolist()}


class Collector:
    """The object that runs episodes in one environment, which holds the `slots` of a run's `total_slots`.

    `run` and `advance` step all the slots together, so that nothing depends on timing. A `stream` lets them part,
    as does an environment that `steps_apart`.
    """

    def __init__(
        self,
        env: Env,
        engine: Engine,
        slots: range,
        total_slots: int,
        collecting: Collecting | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self._env, self._slots, self._total_slots = env, slots, total_slots
        self._live_in = partial(LiveEpisodes, env, engine, collecting or Collecting(), teacher)
        self._device = torch.device(env.spec.device)
        self.stream = EpisodeStream(env, self._live_in, len(slots))
        # For `advance`: each slot's current episode, and the chunks it has run so far (number, turn, chunk).
        self._numbers = torch.arange(slots.start, slots.stop, device=self._device)
        self._history: Columns = {}
        self._to_record: dict[int, str] = {}
        self._open: LiveEpisodes | None = None
        """Those episodes, as they run. Without it, they have to be replayed."""

    @property
    def spec(self) -> Spec:
        return self._env.spec

    @property
    def restarts(self) -> int:
        return self._env.restarts

    async def run(self, episodes: Columns, acting: Acting, record: Mapping[int, str] | None = None) -> Batch:
        """Run each of `episodes` to its end. `record` maps episode numbers to paths (see `Starts`)."""
        self._open = None
        waiting, log = WaitingEpisodes(), TurnLog()
        waiting.add(move(episodes, self._device))
        if self.spec.steps_apart:
            acting = acting._replace(merges=not acting.truncation)
            async with task_group() as group:
                for slots in self.spec.partitions:
                    group.create_task(self._live_in(slots, acting).drive(waiting, log, record or {}))
        else:
            await self._in_all_slots(acting).drive(waiting, log, record or {})
        return assemble(log)

    async def advance(
        self, schedule: Schedule, turns: int, temperature: float | None, sample: Sample | None = None
    ) -> Batch:
        """Take `turns` decisions for each slot. Episodes left open are bootstrapped, and go on in the next call.

        Slot s of a run's n runs episodes s, s + n, s + 2n and so on. With 2 slots and 4 turns:

            slot 0    0 0 0 2 | 2 2 4 4
            slot 1    1 1 1 1 | 1 3 3 3

        The first batch has all of episode 0, and the first parts of 1 and 2. The second has their other parts.
        """
        if sample:
            self._to_record = sample.paths(self._next_to_start())
        running = self._open = self._open or await self._replay(schedule, Acting(temperature))
        log = TurnLog(history=[self._history])
        sequences = SlotSequences(schedule, self._numbers, self._total_slots, log, turns * len(self._slots))
        await running.drive(sequences, log, self._to_record)
        if size(running.live):
            log.episodes.append(running.live | {"bootstrap": await running.value(running.obs)})
        self._history = self._still_open(concat(log.history))
        return assemble(log)

    def state(self) -> State:
        return {"number": self._numbers.cpu().clone()}, move(self._history, "cpu")

    def restore(self, slots: Columns, history: Columns) -> None:
        """Take this collector's share of the states of all of them."""
        self._numbers = slots["number"][self._slots.start : self._slots.stop].to(self._device, copy=True)
        self._history = self._still_open(move(history, self._device))
        self._open = None

    def _next_to_start(self) -> Tensor:
        """Return, for each slot, the number of the episode that it will next run from its beginning."""
        if not self._open or not self._open.live:
            return self._numbers
        return self._numbers + self._total_slots * torch.isin(self._numbers, self._open.live["number"])

    async def _replay(self, schedule: Schedule, acting: Acting) -> LiveEpisodes:
        """Bring the open episodes back, by their seeds and chunks.

        They are aligned to finish together, because a lockstep simulator cannot leave a slot waiting. One that
        ends early, as it can if the simulator is not deterministic, starts again.

        Where running actions again is not safe, each of those slots goes on to its next episode instead.
        """
        running = self._in_all_slots(acting)
        if size(self._history) and not self.spec.replay_safe:
            self._numbers += self._total_slots * torch.isin(self._numbers, self._history["number"])
            self._history = {}
        if not size(self._history):
            return running
        owner = self._history["number"] % self._total_slots - self._slots.start
        chunks = self._history["chunk"][owner.argsort(stable=True)]
        turns = owner.bincount(minlength=len(self._slots))
        first = offsets_of(turns)
        for remaining in range(int(turns.max()), 0, -1):
            slots = (turns == remaining).nonzero().flatten()
            if len(slots):
                await running.start(slots, schedule(self._numbers[slots]), self._to_record)
            if size(running.live):
                await running.replay(chunks[first[running.live["slot"]] + running.live["turn"]])
        self._history = take(self._history, torch.isin(self._history["number"], running.live["number"]))
        return running

    def _still_open(self, history: Columns) -> Columns:
        return take(history, torch.isin(history["number"], self._numbers)) if history else {}

    def _in_all_slots(self, acting: Acting) -> LiveEpisodes:
        return self._live_in(range(len(self._slots)), acting)
