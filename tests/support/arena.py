"""A small Gymnasium task with an expert, cameras and numbers in its `info`, and the settings that train on it."""

from pathlib import Path

import numpy as np

from triga_envs import End, Outcome, Simulator
from triga_envs.actions import ActionRange, ActionScale

ARENA = ["gymnasium_ppo_mlp", f"env.id={Path(__file__)}:Arena", "env.num_envs=4", "env.processes=1", "eval.record=0"]
ARENA += ["rollout.horizon=8", "optim.epochs=2", "run.steps=2", "run.eval_every=2"]


class Arena(Simulator):
    """A point that moves up to 0.5 a step, and succeeds near the origin. The task `far` starts twice as far out."""

    replay_safe = True
    trials = 4

    def __init__(self, tasks=("near",), dimensions=2, cameras=0, upside_down=False, tolerance=0.3, side=32):
        self.tasks, self.tolerance, self.cameras, self.side = list(tasks), tolerance, cameras, side
        self.action_shape, self.upside_down = (dimensions,), upside_down
        self.action_ranges = (ActionRange(-0.5, 0.5, "float32"),) * dimensions
        self.state_names, self.action_names = "xyz"[:dimensions], ["east", "north", "up"][:dimensions]
        self.scale = ActionScale(self.action_ranges, self.choices)

    def time_limit(self, task):
        return 4

    def reset(self, task, seed):
        reach = 2 if self.tasks[task] == "far" else 1
        self.position = np.random.default_rng(seed).uniform(-reach, reach, self.action_shape).astype(np.float32)
        self.task, self.steps = self.tasks[task], 0

    def step(self, action):
        self.position, self.steps = self.position + self.scale(action), self.steps + 1
        distance = float(np.linalg.norm(self.position))
        self.step_info = {"steps": self.steps, "note": "text", "unknown": np.nan, f"in_{self.task}": np.float32(7)}
        return Outcome(-distance, End.OPEN, distance < self.tolerance)

    def observe(self):
        frames = {key: self.frame(number) for number, key in enumerate(["image", "wrist_image"][: self.cameras])}
        frames = {key: frame[::-1, ::-1] if self.upside_down else frame for key, frame in frames.items()}
        return {"state": self.position, **frames, **({"instruction": f"go {self.task}"} if frames else {})}

    def frame(self, camera):
        """Upright, it is white in its top left corner, and says the step and the camera by its colour."""
        frame = np.empty((self.side, self.side, 3), np.uint8)
        frame[:], frame[:8, :8] = (50 * self.steps, 200 * camera, 100), 255
        return frame

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def expert(self, rng):
        return (-2 * self.position).clip(-1, 1), (-2 * self.position).clip(-1, 1)
