"""The settings of robot policies. Importing this offers the simulators too."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import triga_embodied.simulators  # noqa: F401
from triga import pretrained, recipes
from triga.config import Config, Footprint, PolicyConfig
from triga.schema import Count, within

if TYPE_CHECKING:
    from triga.device import Compute
    from triga.policy import Policy
    from triga_envs import Spec


@dataclass
class GaussianConfig(PolicyConfig):
    width: Count = 128
    log_std: Annotated[float, within(-10, 3)] = -0.5
    """Of the exploration noise, at the start."""
    learn_std: bool = True

    def conflicts(self, config: Config) -> Iterator[str]:
        if config.trainer.gradient_checkpointing:
            yield f"policy={self.name} has no repeated layers for trainer.gradient_checkpointing=true to act on."

    def footprint(self, config: Config) -> Footprint:
        """Two perceptrons. What the environment adds to them is small beside a worker's process."""
        return Footprint(trainable=4 * self.width**2, training_token=self.width, deciding=4 * self.width)


@dataclass
class MLPConfig(GaussianConfig):
    name: str = "mlp"

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from super().conflicts(config)
        if getattr(config.env, "pixels", False):
            yield "policy=mlp looks at no image, and env.pixels=true hides the objects' state. Use policy=smallvla."

    def build(self, config: Config, spec: Spec, compute: Compute) -> Policy:
        from triga_embodied.mlp import MLP

        return MLP(self, spec, critic=config.algorithm.critic)


@dataclass
class SmallVLAConfig(GaussianConfig):
    name: str = "smallvla"
    path: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The frozen sentence encoder that reads instructions."""
    keypoints: Count = 4

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from super().conflicts(config)
        yield from pretrained.path_faults("policy.path", self.path)
        if not getattr(config.env, "pixels", True):
            yield "policy=smallvla needs a camera. Set env.pixels=true."

    def build(self, config: Config, spec: Spec, compute: Compute) -> Policy:
        from triga_embodied.smallvla import SmallVLA

        return SmallVLA(self, spec, critic=config.algorithm.critic)


recipes.register("policy", MLPConfig)
recipes.register("policy", SmallVLAConfig)
