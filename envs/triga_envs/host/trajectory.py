"""Every step of an episode, on its way from a simulator's process into a data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Trajectory:
    """Every step of one episode, for a data set."""

    path: str
    """Where it is written, without its suffix."""
    instruction: str
    """What the episode asks for. Without an instruction, it is the task's name."""
    fps: float
    columns: dict[str, Any] = field(default_factory=dict)
    """A row for each step: the `state` and frames observed before it, its `action` to imitate, the
    `executed_action`, its `reward`, its `success`, and whether the simulator `terminated`."""
    notes: dict[str, np.ndarray] = field(default_factory=dict)
    """Further columns, which a data set keeps under their own names."""

    def add(self, row: Mapping[str, Any]) -> None:
        for key, value in row.items():
            self.columns.setdefault(key, []).append(value)

    def write(self) -> None:
        np.savez(f"{self.path}.npz", instruction=self.instruction, fps=self.fps, **self.columns)

    @classmethod
    def read(cls, path: str) -> "Trajectory":
        with np.load(f"{path}.npz") as stored:
            columns = dict(stored)
        return cls(path, columns.pop("instruction").item(), columns.pop("fps").item(), columns)
