"""Collecting under lag. Episodes are submitted as slots come free, and each lane goes on at its own pace."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from triga.bad_values import Flaw
from triga.batch import Batch
from triga.ragged import Columns, concat, move, size, take
from triga.rollout.lane import Acting, Lane
from triga.rollout.turn_log import TurnLog, assemble
from triga_envs import End, Env


class Ended(NamedTuple):
    """All that the runner needs to know of an episode before it trains on it."""

    group: int
    total_reward: float
    is_sound: bool


class Stream:
    def __init__(self, env: Env, make_lane: Callable[[range, Acting], Lane], slots: int) -> None:
        self._env, self._make_lane = env, make_lane
        self._device = torch.device(env.spec.device)
        self._idle = list(env.spec.lanes or [range(slots)])
        """The slots of the lanes that have no episode."""
        self._driving: set[asyncio.Task[None]] = set()
        self._waiting: Columns = {}
        self._to_record: dict[int, str] = {}
        self._log = TurnLog()
        self._news: list[Ended] = []
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()
        self._restarts = env.restarts

    async def submit(self, episodes: Columns, temperature: float | None, record: Mapping[int, str]) -> None:
        """Queue some rows of the schedule. Each starts in the first slot that is free."""
        self._waiting = concat([self._waiting, move(episodes, self._device)])
        self._to_record |= record
        unclaimed = size(self._waiting)
        while self._idle and unclaimed > 0:
            slots = self._idle.pop(0)
            unclaimed -= len(slots)
            self._driving.add(task := asyncio.create_task(self._drive(slots, Acting(temperature, merges=True))))
            task.add_done_callback(self._driving.discard)

    async def news(self) -> list[Ended]:
        """Wait for an episode to end, and return all that have since the last call. Cancelling it stops every lane."""
        try:
            while not (self._news or self._failure):
                self._changed.clear()
                await self._changed.wait()
        except asyncio.CancelledError:
            self.stop()
            raise
        if self._failure:
            raise self._failure
        news, self._news = self._news, []
        return news

    def remove(self, numbers: Tensor) -> tuple[Batch, int]:
        """Return these episodes, which have ended, and how many simulators were restarted since the last call."""
        before, self._restarts = self._restarts, self._env.restarts
        for number in numbers.tolist() if self._to_record else ():
            self._to_record.pop(number, None)
        return assemble(self._log.remove(numbers.to(self._device))), self._restarts - before

    def stop(self) -> None:
        for task in self._driving:
            task.cancel()

    async def _drive(self, slots: range, acting: Acting) -> None:
        """Run one lane for as long as it has work."""
        lane = self._make_lane(slots, acting)
        try:
            while size(self._waiting) or size(lane.live):
                if size(self._waiting) and size(lane.live) < len(slots):
                    free = lane.free_slots()[: size(self._waiting)]
                    starting = take(self._waiting, slice(len(free)))
                    self._waiting = take(self._waiting, slice(len(free), None))
                    await lane.start(free, starting, self._to_record)
                if ended := await lane.turn(self._log):
                    self._note(ended)
        except Exception as error:
            self._failure = self._failure or error
            self._changed.set()
            self.stop()
        self._idle.append(slots)

    def _note(self, ended: Columns) -> None:
        is_lost = ended["end"] == End.LOST
        if is_lost.any():
            self._waiting = concat([{name: ended[name][is_lost] for name in self._waiting}, self._waiting])
            ended = take(ended, ~is_lost)
        self._news += map(
            Ended, ended["group"].tolist(), ended["return"].tolist(), (ended["flaw"] == Flaw.NONE).tolist()
        )
        self._changed.set()
