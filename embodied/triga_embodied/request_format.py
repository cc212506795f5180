"""What a robot sends to its policy, and what it gets back, in the robot's own terms."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from triga import UserError
from triga.ragged import Column, Columns, Ragged
from triga_embodied.vla.robot.images import bicubic
from triga_envs import Spec
from triga_envs.actions import ActionScale

_MOST_PROMPT_BYTES = 4096
_LONGEST_SIDE = 4096


class RequestFormat:
    """The requests of a robot that stands in for the simulator of `spec`, and the commands that answer them.

    A request has the observations in `reads`. With `resizes`, its frames are brought to the simulator's size.
    """

    def __init__(self, policy_name: str, spec: Spec, reads: Iterable[str], *, resizes: bool) -> None:
        self._policy_name, self._spec, self._resizes = policy_name, spec, resizes
        self._scale = ActionScale(spec.action_ranges, spec.choices) if spec.action_ranges else None
        self.keys = {"prompt" if key == "instruction" else f"observation/{key}": key for key in reads}
        """The simulator's name for each of a request's keys."""

    @property
    def metadata(self) -> dict[str, Any]:
        spec = self._spec
        metadata: dict[str, Any] = {"policy": self._policy_name, "reads": [*self.keys]}
        metadata["actions"] = [spec.chunk, *spec.action_shape]
        if spec.action_ranges:
            metadata["action_low"] = [each.low for each in spec.action_ranges]
            metadata["action_high"] = [each.high for each in spec.action_ranges]
        return metadata | {"state_names": spec.names("state"), "action_names": spec.names("action")}

    def read(self, request: Any) -> Columns:
        """Check a request, and turn it into a batch of one observation."""
        if not isinstance(request, Mapping):
            raise UserError(f"a request is a map, and this is a {type(request).__name__}. It reads {[*self.keys]}.")
        if missing := [name for name in self.keys if name not in request]:
            given = ", ".join(map(str, request))[:500] or "nothing"
            raise UserError(f"the request lacks {', '.join(missing)}. It has: {given}.")
        return {key: self._column(name, key, request[name]) for name, key in self.keys.items()}

    def commands(self, actions: np.ndarray) -> np.ndarray:
        """Return the robot's commands for a policy's [steps, dimensions] actions."""
        if not np.isfinite(actions).all():
            raise UserError("the policy's actions for this observation are not finite numbers, and are not sent.")
        return self._scale(actions) if self._scale else actions

    def actions(self, commands: np.ndarray) -> np.ndarray:
        """Return the actions that a policy must give for these commands."""
        assert self._scale
        return self._scale.inverse(commands).astype(np.float32)

    def _column(self, name: str, key: str, value: Any) -> Column:
        """Turn a request's value into one row of an observation, as the simulator would have given it."""
        if key == "instruction":
            text = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
            text = text.decode(errors="replace") if isinstance(text, bytes) else text
            if not isinstance(text, str) or len(data := text.encode()) > _MOST_PROMPT_BYTES:
                raise UserError(f"{name} must be a string of at most {_MOST_PROMPT_BYTES} bytes.")
            return Ragged.of(torch.tensor([*data], dtype=torch.uint8), torch.tensor([len(data)]))
        shape = self._spec.shapes[key]
        if not key.endswith("image"):
            return torch.from_numpy(finite_numbers(name, value, shape))[None]
        array = as_array(value)
        if array.dtype != np.uint8 or array.shape[2:] != (3,) or not array.size or max(array.shape) > _LONGEST_SIDE:
            found = f"and this is {list(array.shape)} {array.dtype}"
            raise UserError(f"{name} must be [height, width, 3] uint8, of at most {_LONGEST_SIDE} a side, {found}.")
        frame = torch.from_numpy(array.copy())[None]
        frame = frame.flip(1, 2) if self._spec.upside_down else frame  # clients send them upright
        return bicubic(frame, shape[:2]) if self._resizes and array.shape != shape else frame


def as_array(value: Any) -> np.ndarray:
    with suppress(ValueError):  # a list of unequal rows
        return np.asarray(value)
    return np.zeros(0)


def finite_numbers(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = as_array(value)
    if array.shape != shape or array.dtype.kind not in "biuf":
        raise UserError(f"{name} must be {list(shape)} finite numbers, and this is {list(array.shape)} {array.dtype}.")
    if (bad := array[~(abs(array.astype(float)) < 1e38)]).size:
        raise UserError(f"{name} must be {list(shape)} finite numbers, and this holds {bad[0]}.")
    return array.astype(np.float32)
