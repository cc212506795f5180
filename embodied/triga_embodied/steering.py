"""The settings that the flow policies share, for DSRL."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from triga.config import Config, PolicyConfig
from triga.config.schema import Count, Positive

STEERING_KEYS = ("steer_bound", "steer_width")


@dataclass
class SteerableConfig(PolicyConfig):
    """The settings of a flow policy that DSRL can steer."""

    steer: bool | None = None
    """Whether a small actor chooses the starting noise, and the flow is frozen. Unset, it does under `algorithm=dsrl`.
    An export of such a run sets it."""
    steer_bound: Positive = 1.5
    """The actor's noise lies between this and its negative."""
    steer_width: Count = 128
    """The width of the actor's hidden layers."""

    builder = "triga_embodied.builders:steerable"
    own_builder: ClassVar[str]
    """`module:Class` of the policy's builder when no actor steers it."""

    def steers(self, config: Config) -> bool:
        return config.algorithm.family == "dsrl" if self.steer is None else self.steer

    def frozen(self) -> SteerableConfig:
        """Return the settings of the flow under an actor, without whatever would be added to train it."""
        return self

    def validate_steering(self, config: Config) -> Iterator[str]:
        if self.steers(config) != (config.algorithm.family == "dsrl"):
            yield "a steered policy is trained by algorithm=dsrl, which trains no other. Unset policy.steer."

    def unused_steering_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        if not self.steers(config) and not config.run.init_from:
            yield from ((f"policy.{key}", f"algorithm={config.algorithm.name}") for key in STEERING_KEYS)
