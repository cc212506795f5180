"""Watching what an adapter hands to its stock environment, inside the simulator's own process."""

import json
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def spied(make, log):
    """Build a simulator that appends to `log` each action that its stock environment gets, with what was observed."""
    simulator, last = make(), {}
    observe, step = simulator.observe, simulator.step

    def observing():
        obs = observe()
        last["obs"] = {key: np.asarray(value).tolist() for key, value in obs.items()}
        return obs

    def stock_step(stock, *arguments):
        with Path(log).open("a") as file:
            file.write(json.dumps({"obs": last.pop("obs", None), "action": flat(arguments[-1])}) + "\n")
        return stock(*arguments)

    def stepping(action):
        env = getattr(simulator, "scene", None) or simulator._env  # LIBERO's scene steps in place of its environment.
        env.step = partial(stock_step, env.step)
        try:
            return step(action)
        finally:
            del env.step

    simulator.observe, simulator.step = observing, stepping
    return simulator


def flat(action):
    if isinstance(action, dict):
        return [number for part in action.values() for number in flat(part)]
    return np.asarray(action).ravel().tolist()


class Rig(gymnasium.Env):
    """Every kind of action: bounded, bounded on one side, whole numbers, and choices that do not start at 0."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(
        gear=spaces.Discrete(3, start=-1),
        joint=spaces.Box(np.float32([0, -30]), np.float32([10, -20])),
        pump=spaces.Box(5, np.inf, (1,)),
        valve=spaces.Box(100, 200, (1,), np.int32),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype("f"), {}

    def step(self, action):
        assert action in self.action_space
        return self.np_random.uniform(-1, 1, 2).astype("f"), sum(flat(action)), False, False, {}
