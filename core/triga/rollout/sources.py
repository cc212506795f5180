"""Where a collector's next episodes come from: a list that waits for free slots, or each slot's own sequence."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from triga.ragged import Columns, concat, size, take
from triga.rollout.turn_log import TurnLog
from triga_envs import End

Schedule = Callable[[Tensor], Columns]
"""A function from episode numbers to their rows of `triga.rollout.schedule`."""


class EpisodeSource(Protocol):
    """What `LiveEpisodes.drive` asks which episodes to start, and when to stop."""

    def goes_on(self, running: int) -> bool:
        """Return whether another turn is wanted, while this many episodes are running."""
        ...

    @property
    def has_more(self) -> bool:
        """Whether an episode could start."""
        ...

    def fill(self, free_slots: Tensor) -> tuple[Tensor, Columns]:
        """Return those of the slots that get an episode, and the episodes."""
        ...

    def note_ended(self, ended: Columns) -> None:
        """Take note of the episodes that a turn has ended. Any that was lost must be run again."""
        ...


class WaitingEpisodes:
    """A queue of episodes, each of which starts in the first free slot, and runs to its end."""

    def __init__(self, on_finished: Callable[[Columns], None] | None = None) -> None:
        self._on_finished = on_finished
        self._waiting: Columns = {}

    def __len__(self) -> int:
        return size(self._waiting)

    def add(self, episodes: Columns) -> None:
        self._waiting = concat([self._waiting, episodes])

    def goes_on(self, running: int) -> bool:
        return running > 0 or self.has_more

    @property
    def has_more(self) -> bool:
        return len(self) > 0

    def fill(self, free_slots: Tensor) -> tuple[Tensor, Columns]:
        slots = free_slots[: len(self)]
        starting = take(self._waiting, slice(len(slots)))
        self._waiting = take(self._waiting, slice(len(slots), None))
        return slots, starting

    def note_ended(self, ended: Columns) -> None:
        is_lost = ended["end"] == End.LOST
        if is_lost.any():
            lost = {name: ended[name][is_lost] for name in self._waiting}
            self._waiting = concat([lost, self._waiting])
            ended = take(ended, ~is_lost)
        if self._on_finished:
            self._on_finished(ended)


class SlotSequences:
    """Endless episodes for each slot, until the `log` holds enough `decisions`.

    `numbers` has each slot's current episode, and is moved on in place, by the run's `total_slots`.
    """

    has_more = True

    def __init__(self, schedule: Schedule, numbers: Tensor, total_slots: int, log: TurnLog, decisions: int) -> None:
        self._schedule, self._numbers, self._total_slots = schedule, numbers, total_slots
        self._log, self._decisions = log, decisions

    def goes_on(self, running: int) -> bool:
        return self._log.count - self._log.final_observations < self._decisions

    def fill(self, free_slots: Tensor) -> tuple[Tensor, Columns]:
        return free_slots, self._schedule(self._numbers[free_slots])

    def note_ended(self, ended: Columns) -> None:
        finished_slots = ended["slot"][ended["end"] != End.LOST]
        self._numbers[finished_slots] += self._total_slots
