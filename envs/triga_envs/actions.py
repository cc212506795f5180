"""From a policy's actions to the commands that an environment takes. Training and serving share this one mapping."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_UNBOUNDED = 1e30
"""Environments often write a missing bound as the largest number of their type."""


class ActionRange(NamedTuple):
    """What an environment takes in one dimension of an action."""

    low: float | None
    high: float | None
    """The upper bound. Either bound is None where the environment has none."""
    dtype: str
    """NumPy's name for the type in which the environment takes this dimension."""

    @property
    def span(self) -> tuple[float, float]:
        """The commands that a policy's -1 and 1 become."""
        if self.low is None or self.high is None or max(-self.low, self.high) >= _UNBOUNDED:
            return -1.0, 1.0
        return self.low, self.high


class ActionScale:
    """The scale that maps each dimension of an action by its range, and clips it to that range.

    range      choices   the policy gives   the environment takes
    0 to 10    0         -1, 0.6, 1.2       0, 8, 10
    0 to None  0         -1, 0.6, 1.2       0, 0.6, 1.2
    -1 to 1    3         0, 1, 2            -1, 0, 1
    """

    def __init__(self, ranges: Sequence[ActionRange], choices: Sequence[int]) -> None:
        self._low = np.array([-np.inf if each.low is None else each.low for each in ranges], dtype=np.float64)
        self._high = np.array([np.inf if each.high is None else each.high for each in ranges], dtype=np.float64)
        low, high = np.array([each.span for each in ranges], dtype=np.float64).reshape(-1, 2).T
        discrete = self._discrete = np.array(choices or [0] * len(ranges)) > 0
        self._offset = np.where(discrete, low, (high + low) / 2)
        self._factor = np.where(discrete, 1.0, (high - low) / 2)

        types = [np.dtype(each.dtype) for each in ranges]
        self._whole = np.array([dtype.kind != "f" for dtype in types])
        real_types = [dtype for dtype in types if dtype.kind == "f"]
        self._dtype = np.result_type(*real_types) if real_types else np.dtype(np.int64)

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        """Map [..., dimensions] actions to commands of the same shape. They are integers if every dimension is."""
        commands = np.clip(self._offset + self._factor * actions, self._low, self._high)
        return np.where(self._whole, commands.round(), commands).astype(self._dtype)

    def inverse(self, commands: np.ndarray) -> np.ndarray:
        """Return the actions that a policy must give for these commands."""
        return (commands - self._offset) / np.where(self._factor == 0, 1.0, self._factor)

    def saturation_limits(self) -> tuple[tuple[float, float], ...]:
        """Return `Spec.saturation_limits`. A choice never saturates."""
        low = np.where(self._discrete, -np.inf, self.inverse(self._low))
        high = np.where(self._discrete, np.inf, self.inverse(self._high))
        return tuple(zip(low.tolist(), high.tolist(), strict=True))


def numbered(name: str, count: int) -> list[str]:
    """Return names for the numbers of one reading: `grip` if it has one, and `qpos_0`, `qpos_1` if it has two."""
    return [name] if count == 1 else [f"{name}_{index}" for index in range(count)]
