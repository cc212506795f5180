"""The settings for robots that call the policy while it trains."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from triga.builders import KEY_VARIABLE
from triga.config import Config, EnvConfig
from triga.config.base import Slots
from triga.config.schema import Count, Positive, within
from triga_embodied.simulators.base import validate_bounds

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_HIGHEST_VLA_RATE = 1e-4


@dataclass
class RemoteConfig(EnvConfig):
    """The settings of `env=remote`."""

    name: str = "remote"
    num_envs: Slots = 64
    """The most episodes that are open at once. A further robot waits for its first actions."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in `TRIGA_API_KEY`, which clients must then send."""
    port: Annotated[int, within(0, 2**16 - 1)] = 8000
    """The port to listen on. At 0, a free one is taken, and printed."""
    chunk: Count = 1
    """The number of actions in each answer. With `run.init_from`, it is that policy's unless you give it."""
    observations: dict[str, Any] = field(default_factory=dict)
    """The shape of each observation, as in `{state: [6], image: [96, 96, 3], instruction: []}`. Empty, they are those
    that the policy of `run.init_from` was trained on."""
    action_low: list[Any] | None = None
    """The lower bound of each number of an action, or null where it has none. No command outside the bounds is sent.
    Unset, they are those that the policy of `run.init_from` was trained with."""
    action_high: list[Any] | None = None
    """The upper bounds, to go with `env.action_low`."""
    fps: Positive = 30.0
    """The robots' actions a second, which the stored episodes record."""
    max_steps: Count = 10_000
    """The most actions in an episode. One that reaches it is kept, and its client gets an error."""
    success_classifier: str | None = None
    """A folder from `triga fit-success`. A request whose pictures show success then counts as one. An episode's first
    earns 1 more, unless it brings a `success` and a positive `reward` of its own."""

    builder = "triga_embodied.remote.builder:RemoteBuilder"
    calls_policy: ClassVar[bool] = True
    scales_actions: ClassVar[bool] = True

    def paths(self) -> dict[str, str | None]:
        return {"env.success_classifier": self.success_classifier}

    def validate(self, config: Config) -> Iterator[str]:
        if not config.trains:
            yield "env=remote only trains. To try a policy on a robot, use `triga serve`."
        if self.host not in _LOOPBACK and not os.environ.get(KEY_VARIABLE):
            yield f"env.host={self.host} would let anyone train this policy. Put a key in {KEY_VARIABLE}."
        if config.rollout.group_size > 1:
            yield "env=remote cannot give several episodes the same start. Set rollout.group_size=1, under PPO."
        if config.warmup.episodes or config.algorithm.imitates:
            yield "env=remote has no expert to imitate. Fine-tune on env=demonstrations first, and set run.init_from."
        is_published = hasattr(config.policy, "lora_rank") and config.algorithm.family != "dsrl"
        if is_published and config.optim.lr > _HIGHEST_VLA_RATE and not config.is_chosen("optim.lr"):
            yield f"optim.lr={config.optim.lr:g} is for small policies. Set it for policy={config.policy.name}."
        yield from validate_bounds(self.action_low or [], self.action_high or [])
        yield from filter(None, map(_fault_in_shape, self.observations.keys(), self.observations.values()))


def _fault_in_shape(key: str, shape: Any) -> str | None:
    sizes = isinstance(shape, list) and all(isinstance(size, int) and size > 0 for size in shape)
    if key.endswith("image"):
        return None if sizes and shape[2:] == [3] else f"env.observations.{key} must be [height, width, 3]."
    if key not in ("state", "instruction"):
        return f"env.observations.{key} must be state, instruction, or a camera whose name ends in image."
    return None if sizes and len(shape) == (key == "state") else f"env.observations.{key}={shape} is not its shape."
