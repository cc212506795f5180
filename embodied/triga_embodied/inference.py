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
from triga.ragged import Column, Columns, Ragged
from triga.rollout.engine import Engine
from triga_embodied.policies.steered import Steered
from triga_embodied.vla.base import VLA
from triga_embodied.vla.robot.images import bicubic
from triga_envs import Spec, gymnasium
from triga_envs.actions import ActionRange, ActionScale

_MOST_PROMPT_BYTES = 4096
_LONGEST_SIDE = 4096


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
        self._config, self._spec, self._engine = config, spec, engine
        self._resizes_itself = isinstance(policy.flow if isinstance(policy, Steered) else policy, VLA)
        self._scale = ActionScale(spec.action_ranges, spec.choices) if spec.action_ranges else None
        reads = spec.shapes if policy.reads is None else policy.reads
        self._keys = {"prompt" if key == "instruction" else f"observation/{key}": key for key in reads}
        self._numbers = itertools.count()

    @property
    def metadata(self) -> dict[str, Any]:
        """The keys that it `reads`, the shape of its `actions`, any bounds of those, and the name of each number."""
        spec = self._spec
        metadata: dict[str, Any] = {"policy": self._config.policy.name, "reads": [*self._keys]}
        metadata["actions"] = [spec.chunk, *spec.action_shape]
        if spec.action_ranges:
            metadata["action_low"] = [each.low for each in spec.action_ranges]
            metadata["action_high"] = [each.high for each in spec.action_ranges]
        return metadata | {"state_names": spec.names("state"), "action_names": spec.names("action")}

    def infer(self, observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the `actions` for one observation, as [chunk, dimensions] commands.

        Its keys are a client's, such as `observation/state` and `prompt`, or a simulator's: `state` and `instruction`.
        """
        if isinstance(observation, Mapping):
            observation = {name: observation[key] for name, key in self._keys.items() if key in observation} | {
                **observation
            }
        acting = self.act(self.read(observation), next(self._numbers))
        with ThreadPoolExecutor(1) as thread:  # The caller's own may be running an event loop, as a notebook's does.
            return {"actions": thread.submit(asyncio.run, acting).result()}

    def reset(self) -> None:
        """Start a sampling policy's noise from the beginning, as a new connection to a server does."""
        self._numbers = itertools.count()

    def read(self, request: Any) -> Columns:
        """Check a request, and turn it into a batch of one observation."""
        if not isinstance(request, Mapping):
            raise UserError(f"a request is a map, and this is a {type(request).__name__}. It reads {[*self._keys]}.")
        if missing := [name for name in self._keys if name not in request]:
            given = ", ".join(map(str, request))[:500] or "nothing"
            raise UserError(f"the request lacks {', '.join(missing)}. It has: {given}.")
        return {key: self._column(name, key, request[name]) for name, key in self._keys.items()}

    async def act(self, obs: Columns, number: int) -> np.ndarray:
        """Return the commands for an observation. Any noise is keyed by `number`, which counts a client's requests."""
        key = seeds.key(self._config.run.seed, seeds.SeedStream.EVAL, number).reshape(1)
        chunks = (await self._engine.act(obs, key, self._config.eval_temperature)).chunks
        assert isinstance(chunks, torch.Tensor)
        if not chunks.isfinite().all():
            raise UserError("the policy's actions for this observation are not finite numbers, and are not sent.")
        return self._scale(chunks[0].numpy()) if self._scale else chunks[0].numpy()

    def _column(self, name: str, key: str, value: Any) -> Column:
        """Turn a request's value into one row of an observation, as the simulator would have given it."""
        if key == "instruction":
            text = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
            text = text.decode(errors="replace") if isinstance(text, bytes) else text
            if not isinstance(text, str) or len(data := text.encode()) > _MOST_PROMPT_BYTES:
                raise UserError(f"{name} must be a string of at most {_MOST_PROMPT_BYTES} bytes.")
            return Ragged.of(torch.tensor([*data], dtype=torch.uint8), torch.tensor([len(data)]))
        shape, array = self._spec.shapes[key], np.zeros(0)
        with suppress(ValueError):  # a list of unequal rows
            array = np.asarray(value)
        found = f"and this is {list(array.shape)} {array.dtype}"
        if not key.endswith("image"):
            if array.shape != shape or array.dtype.kind not in "biuf":
                raise UserError(f"{name} must be {list(shape)} finite numbers, {found}.")
            if (bad := array[~(abs(array.astype(float)) < 1e38)]).size:
                raise UserError(f"{name} must be {list(shape)} finite numbers, and this holds {bad[0]}.")
            return torch.from_numpy(array.astype(np.float32))[None]
        if array.dtype != np.uint8 or array.shape[2:] != (3,) or not array.size or max(array.shape) > _LONGEST_SIDE:
            raise UserError(f"{name} must be [height, width, 3] uint8, of at most {_LONGEST_SIDE} a side, {found}.")
        frame = torch.from_numpy(array.copy())[None]
        frame = frame.flip(1, 2) if self._spec.upside_down else frame  # clients send them upright
        return frame if self._resizes_itself or array.shape == shape else bicubic(frame, shape[:2])
