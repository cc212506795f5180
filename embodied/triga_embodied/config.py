"""The settings of the small robot policies and of your own. Importing this offers the simulators and the VLAs too."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from omegaconf import MISSING

import triga_embodied.simulators
import triga_embodied.vla.config  # noqa: F401
from triga import pretrained, recipes
from triga.config import Config, ExportOptions, Footprint
from triga.schema import Count, within
from triga_embodied.base import RobotPolicyConfig
from triga_envs import plugins
from triga_envs.errors import UserError, suggest

if TYPE_CHECKING:
    from torch import Tensor

    from triga.device import Compute
    from triga.policy import Policy
    from triga_envs import Spec


@dataclass
class GaussianConfig(RobotPolicyConfig):
    width: Count = 128
    """Of the hidden layers."""
    log_std: Annotated[float, within(-10, 3)] = -0.5
    """Of the exploration noise, at the start."""
    learn_std: bool = True
    """Whether the noise trains."""

    def conflicts(self, config: Config) -> Iterator[str]:
        if config.trainer.gradient_checkpointing:
            yield f"policy={self.name} has no repeated layers for trainer.gradient_checkpointing=true to act on."

    def footprint(self, config: Config) -> Footprint | None:
        """Two perceptrons. What the environment adds to them is small beside a worker's process."""
        return Footprint(trainable=4 * self.width**2, training_token=self.width, deciding=4 * self.width)

    def export(
        self, config: Config, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions
    ) -> dict[str, Any]:
        from triga.training import store

        if options != ExportOptions():
            raise UserError(f"policy={self.name} is exported whole and in float32. Leave out --dtype and --adapter.")
        acting = {name: tensor for name, tensor in trained.items() if not name.startswith("value_head.")}
        store.write(folder / "policy.safetensors", acting)
        return asdict(self)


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
    """Places in the image that it learns to find."""

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from super().conflicts(config)
        yield from pretrained.path_faults("policy.path", self.path)
        if not getattr(config.env, "pixels", True):
            yield "policy=smallvla needs a camera. Set env.pixels=true."

    def build(self, config: Config, spec: Spec, compute: Compute) -> Policy:
        from triga_embodied.smallvla import SmallVLA

        return SmallVLA(self, spec, critic=config.algorithm.critic)


@dataclass
class OwnConfig(GaussianConfig):
    name: str = "own"
    id: str = MISSING
    """`FILE.py:NAME` or `module:NAME`. `NAME(config, spec, critic=..., **kwargs)` makes a `Policy`."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """For its constructor."""

    def conflicts(self, config: Config) -> Iterator[str]:
        source, _, name = self.id.rpartition(":")
        if not source or not name.isidentifier():
            yield f"policy.id={self.id} must name a file or a module and the policy in it, as in my_policy.py:Mine."
        elif source.endswith(".py") and not Path(source).expanduser().is_file():
            yield f"policy.id: there is no file {source}."

    def paths(self) -> dict[str, str | None]:
        return {"policy.id": self.id.rpartition(":")[0]}

    def footprint(self, config: Config) -> None:
        return None

    def build(self, config: Config, spec: Spec, compute: Compute) -> Policy:
        from triga.policy import Policy

        source, _, name = self.id.rpartition(":")
        module, arguments = plugins.load("policy.id", source), {"critic": config.algorithm.critic, **self.kwargs}
        if not callable(make := getattr(module, name, None)):
            known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            raise UserError(f"policy.id: {source} has no class {name}. {suggest(name, known)}")
        try:
            inspect.signature(make).bind(self, spec, **arguments)
        except TypeError as error:
            raise UserError(f"policy.id: {name}(config, spec, critic=..., **policy.kwargs) fails: {error}.") from None
        if not isinstance(policy := make(self, spec, **arguments), Policy):
            raise UserError(f"policy.id: {name} gave a {type(policy).__name__}, and not a triga.policy.Policy.")
        return policy

    def export(
        self, config: Config, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions
    ) -> dict[str, Any]:
        """With its frozen parameters too, which may have been drawn from the run's seed."""
        from triga.device import Compute
        from triga.scheduler.roles import build_policy

        built = build_policy(config, spec, Compute.detect("float32", gpu=False))
        return super().export(config, spec, {**dict(built.named_parameters()), **trained}, folder, options)

    def reopen(self, folder: Path, typed: Collection[str]) -> Path:
        if "policy.id" not in typed:
            raise UserError(f"{folder} needs the code {self.id}. If you trust that, add policy.id={self.id}")
        return folder


for _choice in (MLPConfig, SmallVLAConfig, OwnConfig):
    recipes.register("policy", _choice)
