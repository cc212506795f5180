"""A robot policy as its users call it: one raw observation in, and the robot's commands out."""

import asyncio
import itertools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from triga import UserError, seeds
from triga.config import Config
from triga.policy import Policy
from triga.ragged import Columns
from triga.rollout.engine import Engine
from triga_embodied.policies.steered import Steered
from triga_embodied.request_format import RequestFormat
from triga_embodied.vla.base import VLA
from triga_envs import Spec, gymnasium
from triga_envs.actions import ActionRange


def _registered_ranges(spec: Spec, config: Config) -> tuple[ActionRange, ...]:
    """Return the bounds of the actions of a policy that was stored without them, from Gymnasium's task of its name."""
    with suppress(UserError), closing(gymnasium.make(spec.tasks[0].rpartition(":")[2])) as simulator:
        if simulator.action_shape == spec.action_shape:
            return simulator.action_ranges
    config.run.refuse_unless(
        "units",
        "this policy was stored without the bounds of its actions, so it would answer between -1 and 1, and not in "
        "the robot's units. Export its run again.",
    )
    return ()


class RobotPolicy:
    """What `triga.load_policy` returns for a robot, and what `triga serve` answers with."""

    def __init__(self, config: Config, spec: Spec, policy: Policy, engine: Engine) -> None:
        if spec.action_ranges is None:
            spec = replace(spec, action_ranges=_registered_ranges(spec, config))
        self._config, self._engine = config, engine
        resizes_itself = isinstance(policy.flow if isinstance(policy, Steered) else policy, VLA)
        reads = spec.shapes if policy.reads is None else policy.reads
        self._requests = RequestFormat(config.policy.name, spec, reads, resizes=not resizes_itself)
        self._numbers = itertools.count()

    @property
    def metadata(self) -> dict[str, Any]:
        """The keys that it `reads`, the shape of its `actions`, any bounds of those, and the name of each number."""
        return self._requests.metadata

    def infer(self, observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the `actions` for one observation, as [chunk, dimensions] commands.

        Its keys are a client's, such as `observation/state` and `prompt`, or a simulator's: `state` and `instruction`.
        """
        if isinstance(observation, Mapping):
            observation = {
                name: observation[key] for name, key in self._requests.keys.items() if key in observation
            } | {**observation}
        acting = self.act(self.read(observation), next(self._numbers))
        with ThreadPoolExecutor(1) as thread:  # The caller's own may be running an event loop, as a notebook's does.
            return {"actions": thread.submit(asyncio.run, acting).result()}

    def reset(self) -> None:
        """Start a sampling policy's noise from the beginning, as a new connection to a server does."""
        self._numbers = itertools.count()

    def read(self, request: Any) -> Columns:
        """Check a request, and turn it into a batch of one observation."""
        return self._requests.read(request)

    async def act(self, obs: Columns, number: int) -> np.ndarray:
        """Return the commands for an observation. Any noise is keyed by `number`, which counts a client's requests."""
        key = seeds.key(self._config.run.seed, seeds.SeedStream.EVAL, number).reshape(1)
        chunks = (await self._engine.act(obs, key, self._config.eval_temperature)).chunks
        assert isinstance(chunks, torch.Tensor)
        return self._requests.commands(chunks[0].numpy())
