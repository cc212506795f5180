"""MetaWorld's reach, with demonstrators of mixed skill. Two in three aim beside the goal, and never get there."""

import numpy as np

from triga_envs import End, Outcome
from triga_envs.adapters.metaworld.simulator import MetaWorld

AIMS = np.array([[0.0, 0.0, 0.0], [0.15, 0.0, 0.0], [0.0, 0.0, 0.15]])
"""Where each demonstrator aims, in metres from the goal. Success is within 0.05."""


class MixedReach(MetaWorld):
    def __init__(self) -> None:
        super().__init__("reach-v3")

    def reset(self, task: int, seed: int) -> None:
        super().reset(task, seed)
        self._aim = AIMS[seed % len(AIMS)]

    def step(self, action: np.ndarray) -> Outcome:
        return super().step(action)._replace(end=End.OPEN)

    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        state = self.observe()["state"]
        action = np.append(5 * (state[-3:] + self._aim - state[:3]), 0).clip(-1, 1)
        return action, action + rng.normal(0, 0.2, 4)
