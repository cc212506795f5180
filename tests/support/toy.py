"""A simulator that needs NumPy alone and whose episodes can be worked out by hand."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np

from triga_envs import End, Outcome, Simulator


class Walk(Simulator):
    """A point in the plane, paid for being near the origin. It terminates there, and is truncated after `limit`."""

    tasks, trials, action_shape = ("walk",), 8, (2,)
    replay_safe = True

    def __init__(self, limit=5):
        self.limit, self.observed = limit, 0

    def reset(self, task, seed):
        self.position, self.steps = np.random.default_rng(seed).uniform(-1, 1, 2).astype(np.float32), 0

    def step(self, action):
        self.position, self.steps = self.position + 0.3 * action.clip(-1, 1), self.steps + 1
        distance = float(np.linalg.norm(self.position))
        end = End.TERMINATED if distance < 0.25 else End.TRUNCATED if self.steps == self.limit else End.OPEN
        return Outcome(-distance, end, end == End.TERMINATED)

    def observe(self):
        self.observed += 1
        return {"state": self.position}

    def expert(self, rng):
        return -2 * self.position, -2 * self.position


class Count(Walk):
    """Observes (seed, steps), and pays the step's number. Seed n ends after n % 100 steps: above 100, by truncation."""

    def reset(self, task, seed):
        self.seed, self.steps = seed, 0

    def step(self, action):
        self.steps += 1
        ending = End.TRUNCATED if self.seed > 100 else End.TERMINATED
        return Outcome(self.steps, ending if self.steps == self.seed % 100 else End.OPEN, self.steps == 1)

    def observe(self):
        self.observed += 1
        return {"state": np.array([self.seed, self.steps], dtype=np.float32)}


class Wide(Walk):
    """Each observation is 200 kB."""

    def observe(self):
        return {"state": np.tile(self.position, 25_000)}


class Fails(Walk):
    """Fails in the given way at an episode's third step: while the file `armed` exists, which it removes, or always."""

    def __init__(self, how, armed=None):
        super().__init__(limit=9)
        self.how, self.armed = how, armed

    def step(self, action):
        if self.steps == 2 and (self.armed is None or self.disarm()):
            self.fail()
        return super().step(action)

    def disarm(self):
        try:
            Path(self.armed).unlink()
        except FileNotFoundError:
            return False
        return True

    def fail(self):
        if self.how == "raise":
            raise ZeroDivisionError("the simulator's own fault")
        if self.how == "exit":
            os._exit(9)
        if self.how in ("hang", "dawdle"):
            time.sleep(1000 if self.how == "hang" else 0.45)
        else:
            os.kill(os.getpid(), getattr(signal, self.how))


class Unrepeatable(Fails):
    """Its episodes differ from process to process. It observes which process it is in."""

    def observe(self):
        return {"state": np.array([os.getpid(), self.steps], dtype=np.float32)}


class Spawns(Walk):
    def __init__(self, closed):
        super().__init__()
        self.closed, self.helper = closed, subprocess.Popen(["sleep", "1000"])

    def close(self):
        self.closed.touch()


class Signal(Simulator):
    """What LIBERO observes, in small. The frame is red or blue, and says which way the first two actions should go.

    The best that a policy can do without looking is 0 a step, and the expert earns 1.
    """

    replay_safe = True
    action_shape, trials, upside_down = (7,), 32, True

    def __init__(self, steps=1):
        self.steps = steps

    def time_limit(self, task):
        return self.steps

    def reset(self, task, seed):
        self.way, self.rng = 2 * (seed % 2) - 1, np.random.default_rng(seed)
        self.instruction = ["open the top drawer", "pick up the black bowl and place it on the plate"][seed // 2 % 2]

    def step(self, action):
        reward = float(np.clip(2 * self.way * action[:2], -1, 1).mean())
        return Outcome(reward, End.OPEN, reward > 0.5)

    def observe(self):
        image = self.rng.integers(0, 32, (16, 16, 3), dtype=np.uint8)
        image[..., 1 - self.way] += 200
        state = self.rng.uniform(-0.1, 0.1, 8).astype(np.float32)
        return {"image": image, "wrist_image": image[::-1], "state": state, "instruction": self.instruction}

    def expert(self, rng):
        action = np.array([self.way / 2, self.way / 2, 0.2, 0, 0, -0.2, self.way], dtype=np.float32)
        return action, action
