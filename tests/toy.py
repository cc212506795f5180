"""A simulator that needs NumPy alone and whose episodes can be worked out by hand."""

import os
from dataclasses import replace

import numpy as np

from triga_envs import End, Outcome, Simulator, Spec


class Walk(Simulator):
    """A point in the plane, paid for being near the origin. It terminates there, and is truncated after `limit`."""

    def __init__(self, chunk=2, limit=5):
        self.limit, self.observed = limit, 0
        self.spec = Spec(["walk"], range(1), range(1), 8, {"state": (2,)}, (2,), chunk, expert=True)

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

    def __init__(self, chunk):
        super().__init__(chunk)
        self.spec = replace(self.spec, shapes={"state": (50_000,)})

    def observe(self):
        return {"state": np.tile(self.position, 25_000)}


class Raises(Walk):
    def step(self, action):
        raise ZeroDivisionError("the simulator's own fault")


class Dies(Walk):
    def step(self, action):
        os._exit(9)
