"""Small Gymnasium environments that differ in one thing each, as `env.id=.../rigs.py:NAME`."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

RIGS = __file__


class Rig(gymnasium.Env):
    """Two steps. It observes `keys` in that order, and reports its command as `info["got"]`."""

    def __init__(self, keys=("place", "speed"), low=-1.0, high=1.0, cameras=(), flag="success", fixed=False, token=""):
        parts = [(key, Box(-np.inf, np.inf, (1,))) for key in keys]
        self.observation_space = Dict(parts + [(name, Box(0, 255, (40, 40, 3), np.uint8)) for name in cameras])
        self.action_space = Box(low, high, (2,), np.float32)
        self._flag, self._fixed = flag, fixed

    def _observe(self):
        spaces = self.observation_space.items()
        return {key: np.full(space.shape, self._start, space.dtype) for key, space in spaces}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._start, self._steps = 0.0 if self._fixed else self.np_random.uniform(), 0
        return self._observe(), {}

    def step(self, action):
        self._steps += 1
        info = {self._flag: True, "got": float(action[0])}
        return self._observe(), float(action[0]), self._steps == 2, False, info


class Arm(Rig):
    """Writes down each command that it gets. Its process dies at a second step while the file `fuse` exists."""

    def __init__(self, log, fuse, replay_safe=None):
        super().__init__()
        self._log, self._fuse = Path(log), Path(fuse)
        if replay_safe is not None:
            self.replay_safe = replay_safe

    def step(self, action):
        if self._steps == 1 and self._fuse.exists():
            self._fuse.unlink()
            os._exit(9)
        with self._log.open("a") as log:
            log.write(f"{action[0]}\n")
        return super().step(action)


class Centred(gymnasium.ObservationWrapper):
    """Takes away a mean of all that it has seen."""

    total = count = 0

    def observation(self, obs):
        self.total, self.count = self.total + obs, self.count + 1
        return obs - self.total / self.count


class Decaying(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward / self.steps


class Curriculum(gymnasium.Wrapper):
    ended = 0

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options={"x_init": 1 + self.ended})

    def step(self, action):
        result = self.env.step(action)
        self.ended += result[2] or result[3]
        return result


class Smoothed(gymnasium.ActionWrapper):
    last = 0

    def action(self, action):
        self.last = (self.last + action) / 2
        return self.last


class Mirrored(gymnasium.Wrapper):
    replay_safe = False


def _frozen(env):
    env = gymnasium.wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


_WRAPPERS = {
    "Centred": Centred,
    "Decaying": Decaying,
    "Curriculum": Curriculum,
    "Smoothed": Smoothed,
    "Mirrored": Mirrored,
    "frozen": _frozen,
    "stacked": lambda env: gymnasium.wrappers.FrameStackObservation(env, 2),
    "noisy": lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: reward + env.np_random.normal()),
}


def wrapped(wrapper):
    return (_WRAPPERS.get(wrapper) or getattr(gymnasium.wrappers, wrapper))(gymnasium.make("Pendulum-v1"))


def on_rig(name="Rig", **kwargs):
    """The settings for a quick run of `gymnasium_ppo_mlp` on one of these."""
    sizes = [
        "env.num_envs=2",
        "env.processes=1",
        "rollout.horizon=4",
        "eval.episodes=2",
        "eval.record=0",
        "run.steps=1",
    ]
    return [f"env.id={RIGS}:{name}", *sizes, *(f"env.kwargs.{key}={value}" for key, value in kwargs.items())]
