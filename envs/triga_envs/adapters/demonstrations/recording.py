"""What each format of demonstrations provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from triga_envs.actions import ActionRange, ActionScale
from triga_envs.errors import UserError, refuse_lfs_pointer, suggest

KEYS = ("image", "wrist_image", "right_wrist_image", "state", "action")

Columns = Mapping[str, Sequence[str]]
"""The data set's names for some of the `KEYS`. A camera has one, and the state and the action may have several."""

_MOST_EPISODES, _MOST_SAMPLES = 2_000, 100_000


class Recording(ABC):
    """The base of the readers of demonstrations, each for one format."""

    lengths: Sequence[int]
    """The number of steps in each episode."""
    upside_down = False
    has_frames = True
    """Whether its frames are read."""
    task: str | None = None
    """The name of the one task that all its episodes show, if it says."""
    state_names: Sequence[str] = ()
    action_names: Sequence[str] = ()
    action_ranges: tuple[ActionRange, ...] = ()
    controller: str | None = None
    choices: tuple[int, ...] = ()
    """This and the four before it are those of the simulator that was recorded, where they are known."""

    @abstractmethod
    def recorded_numbers(self, episode: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an episode's actions and states, each [steps, dimensions]. Without a state, that has no dimensions."""

    @abstractmethod
    def look(self, episode: int, step: int) -> dict[str, Any]:
        """Return the frames of one step of an episode, and any `instruction`."""

    def outcomes(self, episode: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each step's reward, and whether the task was over after it."""
        raise UserError("rewards are read only from LeRobot data sets, such as `triga record` writes.")

    def successes(self, episode: int) -> np.ndarray:
        """Return whether the task was done after each step."""
        raise UserError("success is read only from LeRobot data sets, such as `triga record` writes.")

    def interventions(self, episode: int) -> np.ndarray:
        """Return whether a person chose each step's action, in an episode that a policy ran."""
        return np.zeros(self.lengths[episode], bool)

    def observed_steps(self, episode: int) -> np.ndarray:
        """Return the steps that have an observation of their own. Any other repeats the one before it."""
        return np.arange(self.lengths[episode])

    def numbers(self, episode: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `recorded_numbers`, with the actions that a policy must give for the recorded commands."""
        commands, states = self.recorded_numbers(episode)
        return self._in_policy_units(commands), states

    def executed_actions(self, episode: int) -> np.ndarray:
        """Return the actions that ran, in a policy's units. They differ from its `numbers` by an expert's noise."""
        return self.numbers(episode)[0]

    def _in_policy_units(self, commands: np.ndarray) -> np.ndarray:
        if self.action_ranges:
            return ActionScale(self.action_ranges, self.choices).inverse(commands).astype(np.float32)
        return commands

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
            chunks.append(chunks_from(actions, steps, chunk))
            states.append(state[steps])
        return np.concatenate(chunks), np.concatenate(states)


def chunks_from(actions: np.ndarray, steps: np.ndarray, chunk: int) -> np.ndarray:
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


def joined(parts: Sequence[Any]) -> np.ndarray | None:
    """Lay columns, each with a row for each step, side by side. Return None if there are none."""
    return np.hstack([np.asarray(part, np.float32).reshape(len(part), -1) for part in parts]) if parts else None


def check_columns(columns: Columns, offered: Sequence[str], origin: Path) -> None:
    for key, names in columns.items():
        for name in (name for name in names if name not in offered):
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
