"""The settings of the small robot policies and of your own. Importing this registers every robot choice."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from omegaconf import MISSING

from triga import peers, pretrained
from triga.config import Config, PolicyConfig, recipes
from triga.config.algorithm import Family
from triga.config.schema import Count, Natural, OptionalCount, Positive, one_of, within
from triga_embodied.rlinf.keys import RLINF
from triga_embodied.simulators import SIMULATORS
from triga_embodied.steering import STEERING_KEYS, SteerableConfig
from triga_embodied.vla.families import FAMILIES

_TRAINED_BY: dict[str, tuple[Family, ...]] = {
    "gaussian": ("policy gradient", "imitation", "distillation", "dagger", "sac"),
    "flow": ("policy gradient", "imitation", "dagger", "recap", "dsrl"),
    "tokens": ("policy gradient", "imitation", "dagger"),
}
_KEYS_OF_HEAD = {
    "gaussian": ("log_std", "learn_std", "squash"),
    "flow": ("denoise_steps", "flow_target", "normalize_actions", "noise_level", "noisy_step", *STEERING_KEYS),
}
_FURTHER_FEATURES = ("instruction_features", "position_octaves")


@dataclass
class GaussianConfig(PolicyConfig):
    """The settings of a policy that starts from random weights, and can explore with normal noise."""

    width: Count = 128
    """The width of the policy's hidden layers."""
    log_std: Annotated[float, within(-10, 3)] = -0.5
    """The logarithm of the exploration noise's standard deviation, at the start of training."""
    learn_std: bool = True
    """Whether the exploration noise's standard deviation is trained."""
    weights: str | None = None
    """An export whose weights and statistics the policy starts from, which `run.init_from` sets. Unset, it starts from
    random weights."""
    squash: bool | None = field(default=None, kw_only=True)
    """Whether the network also gives each standard deviation, and tanh keeps the actions between -1 and 1. Unset, it
    does under SAC and RLPD, which need that."""

    trained_by: ClassVar[tuple[Family, ...]] = ("policy gradient", "imitation", "distillation", "dagger", "sac")
    identity: ClassVar[tuple[str, ...]] = ("name", "width")
    weights_key: ClassVar[str] = "weights"
    advice: ClassVar[Mapping[str, str]] = {
        "saturation": "Check that the action space of env.id is wide enough for the task, or explore less, with a "
        "lower policy.log_std or rollout.temperature"
    }

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        return ("width", "squash")

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {"policy.weights": self.weights}

    def validate(self, config: Config) -> Iterator[str]:
        if config.trainer.gradient_checkpointing:
            yield f"policy={self.name} has no repeated layers for trainer.gradient_checkpointing=true to act on."
        if self.squash is False and config.algorithm.family == "sac":
            yield f"algorithm={config.algorithm.name} needs a squashed policy. Unset policy.squash."

    def is_squashed(self, config: Config) -> bool:
        return config.algorithm.family == "sac" if self.squash is None else self.squash

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        if self.is_squashed(config):
            yield "policy.learn_std", "policy.squash=true"


@dataclass
class SmallConfig(SteerableConfig, GaussianConfig):
    """The settings of Triga's own small policies, which have a choice of heads."""

    head: Annotated[str, one_of(*_TRAINED_BY)] = "gaussian"
    """How actions are drawn: from a `gaussian`, by a `flow` that denoises a chunk as π0 does, or as `tokens`, with 256
    bins for each dimension as in OpenVLA-OFT."""
    denoise_steps: Count = 4
    """The number of steps in which a flow head turns noise into a chunk of actions."""
    flow_target: Annotated[str, one_of("actions", "velocity")] = "actions"
    """What a flow head's network gives: the clean `actions`, from which the velocity follows, or the `velocity` itself.
    A small network is more precise with the first, since it need not carry the noise through its layers."""
    normalize_actions: bool = True
    """Whether a flow head works in units of the first demonstrations' standard deviations, as π0 does. Its noise is
    then small in the dimensions that move little."""
    noise_level: Positive = 0.5
    """The level of the noise that Flow-SDE adds, in one denoising step of each decision. `rollout.temperature` scales
    it."""
    noisy_step: Annotated[int | None, within(0)] = None
    """The denoising step, from 0, in which Flow-SDE adds its noise. Unset, each decision draws one."""

    trained_by: ClassVar[tuple[Family, ...]] = (*GaussianConfig.trained_by, "recap", "dsrl")
    identity: ClassVar[tuple[str, ...]] = (*GaussianConfig.identity, "head", "flow_target", "normalize_actions")

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        return (*super().inherited_keys, "head", "flow_target", "normalize_actions", "denoise_steps", *STEERING_KEYS)

    @property
    def other_heads_keys(self) -> list[str]:
        return [key for head, keys in _KEYS_OF_HEAD.items() if head != self.head for key in keys]

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        yield from self.validate_steering(config)
        family, inherits_head = config.algorithm.family, config.run.init_from and not self.weights
        if family not in _TRAINED_BY[self.head] and not inherits_head:
            fitting = " or ".join(head for head, families in _TRAINED_BY.items() if family in families)
            yield f"algorithm={config.algorithm.name} cannot train policy.head={self.head}. Set policy.head={fitting}."
        if self.head == "flow" and (self.noisy_step or 0) >= self.denoise_steps:
            yield f"policy.noisy_step={self.noisy_step} must be below policy.denoise_steps={self.denoise_steps}."
        if self.steers(config) and not (self.weights or config.run.init_from):
            yield "algorithm=dsrl steers a policy that has been trained. Set run.init_from to its run or its export."
        if family == "recap" and not (self.weights or config.run.init_from or config.warmup.episodes):
            yield "algorithm=recap improves a policy that has been trained. Set run.init_from, or warmup.episodes."

    def is_squashed(self, config: Config) -> bool:
        return self.head == "gaussian" and super().is_squashed(config)

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        yield from super().unused_keys(config)
        yield from ((f"policy.{key}", f"policy.head={self.head}") for key in self.other_heads_keys)
        if self.head == "flow":
            yield "algorithm.entropy_coef", "policy.head=flow"
            yield from self.unused_steering_keys(config)


@dataclass
class MLPConfig(SmallConfig):
    """The settings of `policy=mlp`."""

    name: str = "mlp"
    activation: Annotated[str, one_of("tanh", "relu")] = "tanh"
    """The activation of the hidden layers."""

    own_builder = "triga_embodied.builders:MLPBuilder"
    reads_frames: ClassVar[bool] = False
    identity: ClassVar[tuple[str, ...]] = (*SmallConfig.identity, "activation")

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        return (*super().inherited_keys, "activation")

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if getattr(config.env, "pixels", False):
            yield (
                f"policy={self.name} looks at no image, and env.pixels=true hides the objects' state. Use "
                "policy=smallvla or policy=cnn, or set env.pixels=false."
            )


@dataclass
class CNNConfig(SmallConfig):
    """The settings of `policy=cnn`."""

    name: str = "cnn"
    width: Count = 512
    channels: list[int] = field(default_factory=lambda: [32, 64, 64])
    """The output channels of each convolution, which also sets how many there are."""
    cameras: OptionalCount = None
    """The number of cameras that the policy reads: the main one first, then the wrists', and then any others. Unset, it
    reads all."""

    own_builder = "triga_embodied.builders:CNNBuilder"
    identity: ClassVar[tuple[str, ...]] = (*SmallConfig.identity, "channels", "cameras")

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        return (*super().inherited_keys, "channels", "cameras")

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if min(self.channels, default=0) < 1:
            yield f"policy.channels={self.channels} must list one or more numbers of at least 1."
        if getattr(config.env, "pixels", True) is False:
            yield "policy=cnn needs a camera. Set env.pixels=true."


@dataclass
class SmallVLAConfig(SmallConfig):
    """The settings of `policy=smallvla`."""

    name: str = "smallvla"
    path: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The frozen sentence encoder that reads instructions, as a hub name or a folder."""
    keypoints: Count = 4
    """The number of places in the image that the policy learns to find, for each camera."""
    cameras: Count = 1
    """The number of cameras that the policy reads: the main one first, then the wrists', and then any others."""
    instruction_features: Natural = 0
    """How many numbers of the instruction the head reads directly. At 0, the instruction only chooses the keypoints."""
    position_octaves: Annotated[int, within(0, 8)] = 0
    """How many sine waves the head reads of each of the state's first three numbers, which must be the gripper's
    position in metres. The longest is 40 cm, and each halves that. They let an update act on one place alone."""

    own_builder = "triga_embodied.builders:SmallVLABuilder"
    identity: ClassVar[tuple[str, ...]] = (*SmallConfig.identity, "path", "keypoints", *_FURTHER_FEATURES)

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        return (*super().inherited_keys, "path", "keypoints", "cameras", *_FURTHER_FEATURES)

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        yield from pretrained.validate_path("policy.path", self.path)
        if getattr(config.env, "pixels", True) is False:
            yield "policy=smallvla needs a camera. Set env.pixels=true."


@dataclass
class FlowMLPConfig(MLPConfig):
    """The settings of `policy=flow_mlp`, which is `policy=mlp` with a flow head that predicts the velocity."""

    name: str = "flow_mlp"
    head: Annotated[str, one_of("flow")] = "flow"
    width: Count = 256
    denoise_steps: Count = 10
    flow_target: Annotated[str, one_of("actions", "velocity")] = "velocity"
    normalize_actions: bool = False


@dataclass
class OwnConfig(GaussianConfig):
    """The settings of `policy=own`, which your policy's constructor gets."""

    name: str = "own"
    id: str = MISSING
    """Your policy's class, as `FILE.py:NAME` or `module:NAME`. It is called as `NAME(config, spec, critic=...,
    **kwargs)`."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for your policy's constructor."""

    builder = "triga_embodied.builders:OwnBuilder"
    identity: ClassVar[tuple[str, ...]] = (*GaussianConfig.identity, "id")
    frozen_from_seed: ClassVar[bool] = True

    def validate(self, config: Config) -> Iterator[str]:
        source, _, name = self.id.rpartition(":")
        if not source or not name.isidentifier():
            yield f"policy.id={self.id} must name a file or a module and the policy in it, as in my_policy.py:Mine."
        elif source.endswith(".py") and not Path(source).expanduser().is_file():
            yield f"policy.id: there is no file {source}."

    def paths(self) -> dict[str, str | None]:
        return {"policy.id": self.id.rpartition(":")[0], "policy.weights": self.weights}


for _policy in (MLPConfig, CNNConfig, SmallVLAConfig, FlowMLPConfig, OwnConfig, *FAMILIES):
    recipes.register("policy", _policy)
for _simulator in SIMULATORS:
    recipes.register("env", _simulator)
peers.register(RLINF)
