"""The simulator that replays demonstrations, one decision at a time."""

from functools import lru_cache
from typing import Any

import numpy as np

from triga_envs.adapters.demonstrations.recording import Recording, chunks_from
from triga_envs.errors import UserError
from triga_envs.protocol import HELD_OUT, End
from triga_envs.simulator import Outcome, Simulator

_FEWEST_TO_SPLIT = 5
_HELD_OUT_FRAMES = 256


class Replay(Simulator):
    """The simulator that replays a recording.

    An episode is one decision: a frame that the seed draws evenly from all there are, and the actions after it.

    The share `held_out` of the demonstrations is kept from training, and is what an evaluation's seeds draw from.
    """

    replay_safe = True

    def __init__(self, recording: Recording, name: str, chunk: int, held_out: float) -> None:
        self._recording, self._chunk = recording, chunk
        if not any(recording.lengths):
            raise UserError(f"env.id: {name} has no frames.")
        lengths = np.array(recording.lengths)
        is_held_out = held_out_episodes(len(lengths), held_out)
        self._training_ends = np.cumsum(np.where(is_held_out, 0, lengths))
        self._held_out_ends = np.cumsum(np.where(is_held_out, lengths, 0))
        self.trials = _HELD_OUT_FRAMES if is_held_out.any() else 0
        self.tasks, self.upside_down = [name], recording.upside_down
        actions, states = _numbers(recording, 0)
        if not recording.has_frames and not states.size:
            raise UserError(f"env.id: {name} has no state to observe. Set env.columns.state, or env.pixels=true.")
        self.action_shape = actions.shape[1:]
        self.state_names, self.action_names = recording.state_names, recording.action_names
        self.action_ranges, self.choices = recording.action_ranges, recording.choices
        self.about = {"controller": recording.controller} if recording.controller else {}

    def time_limit(self, task: int) -> int:
        return self._chunk

    def reset(self, task: int, seed: int) -> None:
        ends = self._held_out_ends if self.trials and seed < HELD_OUT else self._training_ends
        frame = np.random.default_rng(seed).integers(ends[-1])
        self._episode = int(np.searchsorted(ends, frame, side="right"))
        drawn = frame - ends[self._episode] + self._recording.lengths[self._episode]
        observed = _observed_steps(self._recording, self._episode)
        self._step = int(observed[np.searchsorted(observed, drawn, side="right") - 1])
        actions, states = _numbers(self._recording, self._episode)
        self._due = list(chunks_from(actions, np.array([self._step]), self._chunk)[0])
        self._state = states[self._step]

    def step(self, action: np.ndarray) -> Outcome:
        del self._due[0]
        return Outcome(0.0, End.OPEN if self._due else End.TERMINATED, False)

    def observe(self) -> dict[str, Any]:
        seen = self._recording.look(self._episode, self._step) if self._recording.has_frames else {}
        return seen | ({"state": self._state} if self._state.size else {})

    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self._due[0], self._due[0]


def held_out_episodes(count: int, share: float) -> np.ndarray:
    """Return [count], true for the demonstrations that are held out.

    They are spread evenly, since a data set is often sorted by task: a fifth of 10 are numbers 2 and 7.
    """
    held = min(count - 1, max(1, round(share * count))) if share and count >= _FEWEST_TO_SPLIT else 0
    return np.isin(np.arange(count), [int((index + 0.5) * count / held) for index in range(held)])


@lru_cache(maxsize=256)
def _observed_steps(recording: Recording, episode: int) -> np.ndarray:
    return recording.observed_steps(episode)


@lru_cache(maxsize=256)
def _numbers(recording: Recording, episode: int) -> tuple[np.ndarray, np.ndarray]:
    return recording.numbers(episode)
