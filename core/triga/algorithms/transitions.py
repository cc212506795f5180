"""Transitions for Q-learning, in a replay buffer that holds each observation once."""

from typing import NamedTuple

import torch
from torch import Tensor

from triga.batch import Batch
from triga.ragged import Columns, concat, move, offsets_of, segment_ids, segment_sum, take
from triga.training.replay import ReplayBuffer
from triga_envs import End

_REWARD, _EXECUTED, _TERMINATED = "transition/reward", "transition/executed", "transition/terminated"
_EPISODE, _STEPS_AFTER, _PREVIOUS = "transition/episode", "transition/steps after", "transition/previous"
_EXCLUDED = "transition/excluded"
_NONE = -1


class Transitions(NamedTuple):
    """A mini-batch for Q-learning: decisions, with their rewards and their next observations.

    Each field has a row for each transition.
    """

    inputs: Columns
    """The policy's inputs, with the `chunk` that it chose."""
    rewards: Tensor
    """The discounted sum of the chunk's rewards."""
    discounts: Tensor
    """What the next value is multiplied by: gamma to the number of actions that ran, or 0 after a termination."""
    next_inputs: Columns

    def sliced(self, rows: slice) -> "Transitions":
        return Transitions(
            take(self.inputs, rows), self.rewards[rows], self.discounts[rows], take(self.next_inputs, rows)
        )

    def to(self, device: torch.device) -> "Transitions":
        numbers = move({"rewards": self.rewards, "discounts": self.discounts}, device)
        return Transitions(move(self.inputs, device), **numbers, next_inputs=move(self.next_inputs, device))

    def followed_by(self, other: "Transitions") -> "Transitions":
        return Transitions(
            concat([self.inputs, other.inputs]),
            torch.cat([self.rewards, other.rewards]),
            torch.cat([self.discounts, other.discounts]),
            concat([self.next_inputs, other.next_inputs]),
        )


class TransitionBuffer:
    """The replay buffer from which SAC draws its transitions.

    A row is a decision, and names the row before it in its episode. So a next observation is another row's own.

    Episode 7 was cut by a horizon, went on in the next batch, and was then truncated. Episode 8 terminated.

        row        0  1  2  3  4  5
        episode    7  7  8  8  7  7
        previous   -  0  -  2  1  4
        executed   4  4  4  2  3  0
        next       1  4  3  3  5  -

    Row 1 could not be drawn until row 4 came. Row 5 is only a last observation, and is never drawn. Row 3 counts as its
    own next, whose value is multiplied by 0.
    """

    def __init__(self, limit_gb: float, gamma: float) -> None:
        self.rows, self._gamma = ReplayBuffer(limit_gb, extra_row_bytes=8), gamma
        self._next = torch.empty(0, dtype=torch.int64)
        """Each row's next row, or `_NONE`. It follows from the rows, and so is not saved."""
        self._waiting: dict[tuple[int, int], int] = {}
        """The rows that await their next, by their episode's number and its steps so far."""

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.rows.names if not name.startswith("transition/"))

    def add(self, batch: Batch) -> int:
        """Add a batch with final observations, and return how many transitions that has completed."""
        inputs, batch = batch.fetched().inputs, batch.to(torch.device("cpu"))
        episodes, executed = batch.episodes, batch.decisions.num_actions
        decision_offsets, action_offsets = batch.offsets("episode", "decision"), offsets_of(executed)
        firsts, lasts = decision_offsets[:-1], decision_offsets[1:] - 1
        episode_of = segment_ids(decision_offsets)

        place_in_chunk = torch.arange(len(batch.actions)) - action_offsets[segment_ids(action_offsets)]
        rewards = segment_sum(batch.actions.reward * self._gamma**place_in_chunk, action_offsets)
        steps_after = action_offsets[1:] + (episodes.length - action_offsets[decision_offsets[1:]])[episode_of]
        numbers = self.rows.stop + torch.arange(len(executed))
        beginnings = zip(episodes.number.tolist(), (steps_after - executed)[firsts].tolist(), strict=True)
        previous = numbers - 1
        previous[firsts] = torch.tensor([self._waiting.pop(beginning, _NONE) for beginning in beginnings])
        terminated = torch.zeros_like(executed, dtype=torch.bool).index_put((lasts,), episodes.end == End.TERMINATED)

        notes = {_REWARD: rewards, _EXECUTED: executed, _TERMINATED: terminated}
        notes |= {_EPISODE: episodes.number[episode_of], _STEPS_AFTER: steps_after, _PREVIOUS: previous}
        if (excluded := batch.decisions.excluded) is None:
            self.rows.append({**inputs, **notes})
            return self._link(numbers)
        self.rows.append({**inputs, **notes, _EXCLUDED: excluded})
        return self._link(numbers) - int(excluded.sum())

    def relink(self) -> None:
        """Work out each row's next again, after the rows have been restored."""
        self._waiting = {}
        if len(self.rows):
            self._link(torch.arange(self.rows.start, self.rows.stop))

    def sample(self, count: int, generator: torch.Generator) -> Transitions:
        """Draw complete transitions evenly, with replacement. There must be at least one."""
        numbers = torch.empty(0, dtype=torch.int64)
        while len(numbers) < count:
            drawn = self.rows.draw(2 * count, generator)
            if _EXCLUDED in self.rows.names:  # Such a row is still the next of the one before it.
                drawn = drawn[~self.rows.rows(drawn, (_EXCLUDED,))[_EXCLUDED]]
            numbers = torch.cat([numbers, drawn[self._next[drawn % self.rows.capacity] != _NONE]])
        numbers = numbers[:count]
        names = self.input_names
        notes = self.rows.rows(numbers, (_REWARD, _EXECUTED, _TERMINATED))
        discounts = (self._gamma ** notes[_EXECUTED]).masked_fill(notes[_TERMINATED], 0)
        following = self.rows.rows(self._next[numbers % self.rows.capacity], names)
        return Transitions(self.rows.rows(numbers, names), notes[_REWARD], discounts, following)

    def _link(self, numbers: Tensor) -> int:
        """Make these new rows the next of those before them, and return how many transitions that completes."""
        capacity = self.rows.capacity
        self._next = self.rows.with_room(self._next, self.rows.stop)
        notes = self.rows.rows(numbers, (_PREVIOUS, _TERMINATED, _EXECUTED, _EPISODE, _STEPS_AFTER))
        self._next[numbers % capacity] = numbers.where(notes[_TERMINATED], _NONE)
        has_previous = notes[_PREVIOUS] >= self.rows.start
        self._next[notes[_PREVIOUS][has_previous] % capacity] = numbers[has_previous]

        waits = (self._next[numbers % capacity] == _NONE) & (notes[_EXECUTED] > 0)
        places = zip(notes[_EPISODE][waits].tolist(), notes[_STEPS_AFTER][waits].tolist(), strict=True)
        self._waiting.update(zip(places, numbers[waits].tolist(), strict=True))
        return int(has_previous.sum() + notes[_TERMINATED].sum())
