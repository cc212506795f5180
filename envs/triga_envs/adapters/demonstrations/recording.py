"""What a format provides, and the simulator that replays it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from triga_envs.errors import UserError, refuse_lfs_pointer, suggest
from triga_envs.protocol import End
from triga_envs.simulator import Outcome, Simulator

KEYS = ("image", "wrist_image", "right_wrist_image", "state", "action")

_MOST_EPISODES, _MOST_SAMPLES = 2_000, 100_000


class Recording(ABC):
    lengths: Sequence[int]
    """The number of steps in each episode."""
    upside_down = False

    @abstractmethod
    def numbers(self, episode: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an episode's actions and states, each [steps, dimensions]. Without a state, that has no dimensions."""

    @abstractmethod
    def look(self, episode: int, step: int) -> dict[str, Any]:
        """Return the frames of one step of an episode, and its `instruction`."""

    def sample(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """Return chunks and the states that they start from, spread evenly, to measure statistics on.

        No frame is read.
        """
        episodes = np.unique(np.linspace(0, len(self.lengths) - 1, _MOST_EPISODES).round().astype(int))
        stride = 1 + sum(self.lengths[episode] for episode in episodes) // _MOST_SAMPLES
        chunks, states = [], []
        for episode in episodes:
            actions, state = self.numbers(episode)
            steps = np.arange(episode % stride, len(actions), stride)
            chunks.append(_chunks(actions, steps, chunk))
            states.append(state[steps])
        return np.concatenate(chunks), np.concatenate(states)


class Replay(Simulator):
    """An episode is one decision: a frame that the seed draws evenly from all there are, and the actions after it."""

    trials = 0

    def __init__(self, recording: Recording, name: str, chunk: int) -> None:
        self._recording, self._chunk, self._ends = recording, chunk, np.cumsum(recording.lengths)
        if not any(recording.lengths):
            raise UserError(f"env.id: {name} has no frames.")
        self.tasks, self.upside_down = [name], recording.upside_down
        self.action_shape = recording.numbers(0)[0].shape[1:]

    def time_limit(self, task: int) -> int:
        return self._chunk

    def reset(self, task: int, seed: int) -> None:
        frame = np.random.default_rng(seed).integers(self._ends[-1])
        self._episode = int(np.searchsorted(self._ends, frame, side="right"))
        self._step = int(frame - self._ends[self._episode] + self._recording.lengths[self._episode])
        actions, states = self._recording.numbers(self._episode)
        self._due, self._state = list(_chunks(actions, np.array([self._step]), self._chunk)[0]), states[self._step]

    def step(self, action: np.ndarray) -> Outcome:
        del self._due[0]
        return Outcome(0.0, End.OPEN if self._due else End.TERMINATED, False)

    def observe(self) -> dict[str, Any]:
        return self._recording.look(self._episode, self._step) | ({"state": self._state} if self._state.size else {})

    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self._due[0], self._due[0]


def _chunks(actions: np.ndarray, steps: np.ndarray, chunk: int) -> np.ndarray:
    """Cut chunks of actions out of a demonstration. Past the end of a demonstration, its last action is repeated."""
    return actions[np.minimum(steps[:, None] + np.arange(chunk), len(actions) - 1)]


def checked(actions: Any, states: Any, origin: str) -> tuple[np.ndarray, np.ndarray]:
    """Check an episode's numbers, and return them as `Recording.numbers` does. `states` may be None."""
    actions = np.asarray(actions, np.float32).reshape(len(actions), -1)
    states = actions[:, :0] if states is None else np.asarray(states, np.float32).reshape(len(states), -1)
    if len(states) != len(actions):
        raise UserError(f"{origin} has {len(actions)} actions and {len(states)} states.")
    if len(bad := np.flatnonzero(~np.isfinite(np.hstack([actions, states])).all(1))):
        raise UserError(f"{origin} has an action or a state that is not all finite numbers, at step {bad[0]}.")
    return actions, states


def check_columns(columns: Mapping[str, str], offered: Sequence[str], origin: Path) -> None:
    for key, name in columns.items():
        if name not in offered:
            raise UserError(f"env.columns.{key}: {origin} has no {name}. {suggest(name, offered)}")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn any failure to read a file into one message.

    Each library has errors of its own for a file that is missing, cut short or of another layout.
    """
    try:
        yield
    except (UserError, ModuleNotFoundError):
        raise
    except Exception as error:
        with suppress(OSError):
            refuse_lfs_pointer(file)
        raise UserError(f"{file} cannot be read: {type(error).__name__}: {error}") from None
