"""Watching what an adapter hands to its stock environment, inside the simulator's own process."""

import json
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from triga_reasoning.model.causal_lm import CausalLM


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


def spy(monkeypatch, owner, name, before):
    """Call `before` with the arguments of each call of a method."""
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (before(*args), method(*args, **kwargs))[1])


def limit_memory(monkeypatch, rows, from_call=0):
    """Fail a real allocation in any forward pass of more decisions than this."""
    sizes = []

    def score(policy, inputs, *_):
        sizes.append(len(inputs["prompt"]))
        if sizes[-1] > rows and len(sizes) > from_call:
            torch.empty(2**60, dtype=torch.uint8)

    spy(monkeypatch, CausalLM, "score", score)
    return sizes


class OneDevice(TorchDispatchMode):
    """CUDA's rule, which not all of `meta` keeps: tensors on the host may only be scalars, indices or copied."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        operands = args[:1] + args[2:] if operator.__name__.startswith(("index.", "index_put")) else args
        devices = {t.device.type for t in tree_leaves((operands, kwargs)) if isinstance(t, torch.Tensor) and t.dim()}
        assert len(devices) <= 1 or "copy" in operator.__name__, operator
        return operator(*args, **(kwargs or {}))
