"""A simulator with LIBERO's observations, in which nothing moves and nothing is drawn."""

from typing import Any

import numpy as np

from gpu import workload
from triga_envs import End, Outcome, Simulator


class StillLibero(Simulator):
    tasks, action_shape, trials, upside_down = ("still",), (workload.ACTION_DIMS,), 1, True

    def __init__(self, cameras: int) -> None:
        self._cameras = ("image", "wrist_image")[:cameras]

    def reset(self, task: int, seed: int) -> None:
        call = workload.Call(seed % 10, False, 0)
        frames = {name: workload.frames(call, 1, camera)[0] for camera, name in enumerate(self._cameras)}
        self._obs = frames | {"state": np.zeros(8, np.float32), "instruction": workload.instructions(call, 1)[0]}

    def step(self, action: np.ndarray) -> Outcome:
        return Outcome(0.0, End.OPEN, False)

    def observe(self) -> dict[str, Any]:
        return self._obs
