"""The accounts of which groups have been drawn, which may start, and which a step trains on."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Cursor:
    """How far the schedule of groups has come."""

    issued: int = 0
    """The number of groups that have been drawn from it."""
    open: tuple[int, ...] = ()
    """Those of them that have been neither trained on nor filtered out."""

    def draw(self, count: int) -> tuple[list[int], "Cursor"]:
        """Return the next groups to run, of which the open ones come first, and the cursor without them."""
        new = max(0, count - len(self.open))
        return [*self.open[:count], *range(self.issued, self.issued + new)], Cursor(
            self.issued + new, self.open[count:]
        )


class Selection(NamedTuple):
    """One step's groups."""

    groups: list[int]
    filtered: list[int]
    """The flat groups that dynamic sampling has replaced since the step before."""


class GroupQueue:
    """The queue that says which groups may start under lag, and which a step trains on.

    Every group that is issued is trained on once, or filtered, by weights at most `max_lag` versions newer.

    A group that starts under version v is due by step v + max_lag + 1. No more are issued than the steps up to then can
    take. A step takes those that finished first, but a group goes ahead if no later step has room for it in time.
    """

    def __init__(
        self, cursor: Cursor, done: int, steps: int, per_step: int, max_lag: int, resample_rounds: int
    ) -> None:
        self._unissued, self._steps, self._per_step = cursor, steps, per_step
        self._max_lag, self._resample_rounds = max_lag, resample_rounds
        self._taken = done
        """The number of steps that have had their groups."""
        self.version = done
        """The newest version that every engine is known to have."""
        self._due: dict[int, int] = {}
        """The last step for each group that is running or has finished, in the order of their issue."""
        self._finished: list[int] = []
        self._filtered: list[int] = []

    @property
    def cursor(self) -> Cursor:
        """What a checkpoint keeps, as a step takes its groups. A resume runs the open groups again."""
        return Cursor(self._unissued.issued, tuple(sorted([*self._due, *self._unissued.open])))

    @property
    def running(self) -> int:
        return len(self._due) - len(self._finished)

    @property
    def next_place(self) -> tuple[int, int]:
        """The step that the next group to be issued would be in, and its place there, if all finished in order."""
        steps_ahead, place = divmod(len(self._due), self._per_step)
        return self._taken + steps_ahead + 1, place

    def issue(self) -> int | None:
        """Return a group to start, or None if any further one would be too old by its turn."""
        due = min(self.version + self._max_lag + 1, self._steps)
        if len(self._due) >= (due - self._taken) * self._per_step:
            return None
        (group,), self._unissued = self._unissued.draw(1)
        self._due[group] = due
        return group

    def finish(self, group: int, *, is_flat: bool) -> None:
        """Note that all of a group's episodes have ended.

        A flat one is filtered, up to `resample_rounds` steps' worth for each step's worth of groups that are kept.
        """
        batches_begun = 1 + len(self._finished) // self._per_step
        if is_flat and len(self._filtered) < self._resample_rounds * self._per_step * batches_begun:
            del self._due[group]
            self._filtered.append(group)
        else:
            self._finished.append(group)

    def take(self) -> Selection | None:
        """Return the next step's groups, or None if it has to wait."""
        if len(self._finished) < self._per_step:
            return None
        step, chosen = self._taken + 1, dict[int, None]()
        for due in sorted(set(self._due.values())):
            room_in_later_steps = (due - step) * self._per_step
            needed = sum(each <= due for each in self._due.values()) - room_in_later_steps - len(chosen)
            ready = [group for group in self._finished if self._due[group] <= due and group not in chosen]
            if needed > len(ready):
                return None
            chosen |= dict.fromkeys(ready[: max(0, needed)])
        groups = list(chosen | dict.fromkeys(self._finished))[: self._per_step]
        for group in groups:
            del self._due[group]
        selection = Selection(groups, self._filtered)
        self._finished = [group for group in self._finished if group in self._due]
        self._taken, self._filtered = step, []
        return selection


class ArrivalQueue(GroupQueue):
    """The queue for clients, who cannot be kept waiting and may never come.

    Any group may start, and none is ever due. A step takes all that have finished, so no backlog grows.
    """

    def issue(self) -> int | None:
        (group,), self._unissued = self._unissued.draw(1)
        self._due[group] = self._steps
        return group

    def take(self) -> Selection | None:
        if len(self._finished) < self._per_step:
            return None
        selection = Selection(self._finished, self._filtered)
        for group in self._finished:
            del self._due[group]
        self._taken, self._finished, self._filtered = self._taken + 1, [], []
        return selection
