"""The settings of robot environments and policies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from omegaconf import MISSING

from triga import pretrained, recipes
from triga.config import Config, EnvConfig, Footprint, PolicyConfig
from triga.schema import Count, OptionalCount, one_of, within

if TYPE_CHECKING:
    from triga.device import Compute
    from triga.policy import Policy
    from triga_envs import Env, Spec


@dataclass
class ManiSkillConfig(EnvConfig):
    name: str = "maniskill"
    id: str = MISSING
    num_envs: OptionalCount = 8
    processes: OptionalCount = None
    """Simulator processes in each env worker. Unset, one for each of its cores."""
    pixels: bool = False
    chunk: Count = 1
    """Actions a decision. The camera renders once a chunk."""
    max_steps: OptionalCount = None
    """Unset, the task's own time limit."""
    train_max_steps: OptionalCount = None
    """A time limit for training alone. Shorter episodes give more attempts for the same steps."""
    early_end: Annotated[str, one_of("terminate", "truncate", "never")] = "terminate"
    """What a task's report of success or failure does. `truncate` ends the episode, and bootstraps past the end."""
    blank_images: bool = False
    """A control: the policy gets black frames."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """For the task's constructor, such as `control_mode` and `reward_mode`."""

    def conflicts(self, config: Config) -> Iterator[str]:
        if self.blank_images and not self.pixels:
            yield "env.blank_images=true has no image to blank, because env.pixels=false."

    def host_bytes(self, slots: int, cores: int) -> int:
        return (min(slots, self.processes or cores) * 600 + slots * 15) * 2**20

    async def start(self, config: Config, slots: int, shards: int, cores: int) -> Env:
        from triga_envs import maniskill
        from triga_envs.host import ProcessEnv

        names = ("pixels", "chunk", "max_steps", "train_max_steps", "early_end", "blank_images", "kwargs")
        make = partial(maniskill.make, self.id, **{name: getattr(self, name) for name in names})
        return await ProcessEnv.start(make, slots, max(1, (self.processes or cores) // shards))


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


recipes.register("env", ManiSkillConfig)
recipes.register("policy", MLPConfig)
recipes.register("policy", SmallVLAConfig)
