"""Collecting under lag. Episodes are submitted as slots come free, and each partition goes on at its own pace."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from triga.bad_values import Flaw
from triga.ragged import Columns, move
from triga.rollout.live_episodes import Acting, LiveEpisodes
from triga.rollout.sources import WaitingEpisodes
from triga.rollout.turn_log import TurnLog
from triga_envs import Env


class Ended(NamedTuple):
    """All that the runner needs to know of an episode before it trains on it."""

    group: int
    total_reward: float
    is_sound: bool


class EpisodeStream:
    """A collector's episodes under lag: those that wait, those that run, and those that no step has taken yet."""

    def __init__(self, env: Env, live_in: Callable[[range, Acting], LiveEpisodes], slots: int) -> None:
        self._env, self._live_in = env, live_in
        self._device = torch.device(env.spec.device)
        self._idle = list(env.spec.partitions or [range(slots)])
        """The partitions of the slots that have no episode."""
        self._driving: set[asyncio.Task[None]] = set()
        self._waiting = WaitingEpisodes(on_finished=self._note)
        self._to_record: dict[int, str] = {}
        self._log = TurnLog()
        self._news: list[Ended] = []
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()
        self._restarts = env.restarts

    async def submit(self, episodes: Columns, temperature: float | None, record: Mapping[int, str]) -> None:
        """Queue some rows of the schedule. Each starts in the first slot that is free."""
        self._waiting.add(move(episodes, self._device))
        self._to_record |= record
        unclaimed = len(self._waiting)
        while self._idle and unclaimed > 0:
            slots = self._idle.pop(0)
            unclaimed -= len(slots)
            self._driving.add(task := asyncio.create_task(self._drive(slots, Acting(temperature, merges=True))))
            task.add_done_callback(self._driving.discard)

    async def news(self) -> list[Ended]:
        """Wait for an episode to end, and return all that have since the last call. Cancelling it stops them all."""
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

    def remove(self, numbers: Tensor) -> tuple[TurnLog, int]:
        """Return these episodes, which have ended, and how many simulators were restarted since the last call."""
        before, self._restarts = self._restarts, self._env.restarts
        for number in numbers.tolist() if self._to_record else ():
            self._to_record.pop(number, None)
        return self._log.remove(numbers.to(self._device)), self._restarts - before

    def stop(self) -> None:
        for task in self._driving:
            task.cancel()

    async def _drive(self, slots: range, acting: Acting) -> None:
        """Run one partition for as long as it has work."""
        try:
            await self._live_in(slots, acting).drive(self._waiting, self._log, self._to_record)
        except Exception as error:
            self._failure = self._failure or error
            self._changed.set()
            self.stop()
        self._idle.append(slots)

    def _note(self, ended: Columns) -> None:
        self._news += map(
            Ended, ended["group"].tolist(), ended["return"].tolist(), (ended["flaw"] == Flaw.NONE).tolist()
        )
        self._changed.set()
