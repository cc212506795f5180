"""An environment of your own, in Gymnasium's terms. Copy this file, change it, and train on it:

triga train gymnasium_ppo_mlp env.id=examples/own_env.py:Reach env.kwargs.tolerance=0.1
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Reach(gymnasium.Env):
    """A point moves to a goal in the plane, within 30 steps."""

    observation_space = spaces.Dict(position=spaces.Box(-1, 1, (2,)), goal=spaces.Box(-1, 1, (2,)))
    action_space = spaces.Box(-0.1, 0.1, (2,))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"
    replay_safe = True  # Its actions may be run again, to bring an episode back. Leave this out for a real robot.

    def __init__(self, tolerance: float = 0.05) -> None:
        self.tolerance = tolerance

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        # Draw only from self.np_random, and keep nothing from the last episode: the seed must decide this one.
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.position, self.steps = np.clip(self.position + action, -1, 1), self.steps + 1
        distance = float(np.linalg.norm(self.goal - self.position))
        success = distance < self.tolerance
        return self._observe(), -distance, success, self.steps == 30, {"success": success}

    def render(self) -> np.ndarray:
        """Optional: for videos, and for env.pixels=true."""
        frame = np.zeros((64, 64, 3), dtype=np.uint8)
        for channel, point in enumerate((self.position, self.goal)):
            x, y = (30 * (point + 1)).astype(int)
            frame[y : y + 4, x : x + 4, channel] = 255
        return frame

    def _observe(self) -> dict:
        return {"position": self.position, "goal": self.goal}
