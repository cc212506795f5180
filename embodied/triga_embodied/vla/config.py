"""The settings of the published VLAs. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from omegaconf import MISSING

from triga.config import Config, PolicyConfig
from triga.config.algorithm import Family
from triga.config.schema import Count, Natural, OptionalCount, Positive, above, one_of, within
from triga.run import exports
from triga_embodied.steering import STEERING_KEYS, SteerableConfig
from triga_embodied.vla.checkpoints import files

Freeze = Annotated[str, one_of("nothing", "vision", "backbone")]
Resize = Annotated[str, one_of("jpeg_lanczos", "bicubic", "pillow", "pad")]
Normalize = Annotated[str, one_of("quantiles", "extremes", "std")]
Cameras = Annotated[int, within(1, 3)]
ValueFrom = Annotated[str, one_of("expert", "prefix", "padded_prefix")]


@dataclass
class VLAConfig(PolicyConfig):
    path: str = MISSING
    """The checkpoint to start from, as a hub name or a folder. `BASE+ADAPTER` merges a PEFT adapter into it."""
    lora_rank: Natural = 0
    """The rank of the LoRA adapter on each linear layer that is not frozen. At 0 there are no adapters, and those
    layers train whole."""
    lora_alpha: Annotated[float | None, above(0)] = None
    """LoRA's alpha, which scales the adapters by alpha over the rank. Unset, it equals the rank."""
    freeze: Freeze = "nothing"
    """What does not train. `vision` is the vision towers. `backbone` is everything but OpenVLA's heads, or everything
    but π0's action expert."""
    instruction: str | None = None
    """A text that the policy gets in place of the environment's instruction."""
    conventions: Annotated[str, one_of("checkpoint", "config")] = "checkpoint"
    """Where image and action conventions come from when `policy.path` is a Triga export: `checkpoint` uses those stored
    in it, and `config` uses these settings."""

    cameras: Cameras = 1
    """The number of cameras that the network reads: the main one first, and then the wrists'."""
    rotate: bool = False
    """Whether the network sees frames turned by 180°. Otherwise it sees them upright, whichever way the simulator
    renders."""
    resize: Resize = "pillow"
    """How frames are resized. `jpeg_lanczos` is as OpenVLA's authors do on LIBERO, `bicubic` as RLinf does, `pillow` as
    OpenVLA's processor does, and `pad` as openpi does."""
    crop: Annotated[float, within(0.1, 1)] = 1.0
    """The share of each frame's area that is kept, at its centre."""
    augment: Annotated[str, one_of("none", "openvla", "openpi")] = "none"
    """The random crops and colour changes for the frames of demonstrations, named after their authors. `openvla` is
    also OFT's. It goes with `policy.crop=0.9`, which then applies only to frames that are not augmented."""
    statistics: str = "checkpoint"
    """Where the statistics that normalise actions and state come from: `checkpoint`, the path of a JSON file, `fit` to
    measure them on env=demonstrations, or `unit` to scale nothing."""
    statistics_key: str | None = None
    """Which of several sets of statistics to use, by OpenVLA's data set name or openpi's asset id. Unset, there must be
    only one."""
    normalize: Normalize = "quantiles"
    """Which statistics normalise actions and state: their 1% and 99% quantiles, their extremes, or their mean and
    standard deviation."""
    delta_dims: Natural = 0
    """The number of leading action dimensions that the network predicts relative to the robot's state."""
    action_dims: list[int] | None = None
    """The dimensions of the network's action that the robot takes, counted from 0. Unset, it takes all."""
    state_dims: list[int] | None = None
    """The dimensions of the robot's state that the network takes, counted from 0. Unset, it takes all."""
    gripper: Annotated[str, one_of("none", "libero", "bridge")] = "none"
    """The simulator whose gripper command the last action dimension is turned into, from 0 for closed and 1 for
    open."""

    builder = "triga_embodied.builders:VLABuilder"
    network: ClassVar[str]
    """`module:Class` of the family's `VLA`."""
    sampling_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that an export records for serving, and that a recipe which starts from it chooses afresh."""
    exported_keys: ClassVar[tuple[str, ...]] = (
        *("cameras", "rotate", "resize", "crop", "statistics", "statistics_key"),
        *("normalize", "delta_dims", "action_dims", "state_dims", "gripper"),
    )
    """The conventions: settings that the weights were trained with, and that an export records."""
    identity: ClassVar[tuple[str, ...]] = ("name", "path", "lora_rank", "lora_alpha", "freeze")
    format_1_values: ClassVar[Mapping[str, Any]] = {"augment": "none", "crop": 1.0}
    remedies: ClassVar[Mapping[str, str]] = {
        "saturation": "Check that policy.statistics, policy.statistics_key and policy.normalize give this robot's "
        "scale, or lower rollout.temperature"
    }
    eps: ClassVar[float] = 1e-8
    """A number that is added to each range of the statistics, so that none is zero."""
    pads_actions: ClassVar[bool] = False
    """Whether the network pads state and actions to a size of its own."""
    signature_module: ClassVar[str] = "vision_backbone"
    """A module that this family's checkpoints have, by which they are recognised."""

    @property
    def action_horizon(self) -> int | None:
        """The number of actions that one pass predicts. None stands for `env.chunk`."""
        return getattr(self, "horizon", 1)

    @property
    def uses_state(self) -> bool:
        return False

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        return self.exported_keys

    def start_from(self, export: str) -> None:
        """Start from an export whose conventions these settings have inherited, but for any that the user has set."""
        self.path, self.conventions = export, "config"

    def as_teacher(self, path: str) -> VLAConfig:
        return replace(self, path=path, lora_rank=0)

    def validate(self, config: Config) -> Iterator[str]:
        yield from files.validate(self.path)
        if not getattr(config.env, "pixels", True):
            yield f"policy={self.name} needs a camera. Set env.pixels=true."
        if self.statistics == "fit" and config.env.name != "demonstrations" and not self._is_export():
            yield "policy.statistics=fit needs env=demonstrations. For a scripted expert, set policy.statistics=unit."
        if self.statistics not in ("checkpoint", "fit", "unit") and not Path(self.statistics).expanduser().is_file():
            yield f"policy.statistics={self.statistics} is not a file, nor one of: checkpoint, fit, unit."
        if {"", ".."} & set((self.statistics_key or "none").split("/")):
            yield f"policy.statistics_key={self.statistics_key} is not a name. A file goes in policy.statistics."
        for key in ("action_dims", "state_dims"):
            if (dims := getattr(self, key)) is not None and (len(set(dims)) < max(1, len(dims)) or min(dims) < 0):
                yield f"policy.{key}={dims} must list different dimensions, counted from 0."

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        if not self.lora_rank:
            yield "policy.lora_alpha", "policy.lora_rank=0"
        if not config.algorithm.fits_labels and not config.warmup.episodes:
            yield "policy.augment", f"algorithm={config.algorithm.name}"

    def paths(self) -> dict[str, str | None]:
        parts = zip(("policy.path", "policy.path's adapter"), files.parts(self.path), strict=False)
        return dict([*parts, ("policy.statistics", self.statistics)])

    def _is_export(self) -> bool:
        return self.conventions == "checkpoint" and Path(files.parts(self.path)[0], exports.CARD).expanduser().exists()


@dataclass
class OpenVLAConfig(VLAConfig):
    name: str = "openvla"

    network = "triga_embodied.vla.openvla.model:OpenVLA"

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if getattr(config.env, "chunk", 1) > 1:
            yield "policy=openvla predicts one action at a time. Set env.chunk=1."


@dataclass
class OFTConfig(VLAConfig):
    name: str = "openvla_oft"
    horizon: OptionalCount = None
    """The number of actions that one pass predicts, of which the first `env.chunk` run. Unset, it equals
    `env.chunk`."""
    head: Annotated[str, one_of("discrete", "l1")] = "discrete"
    """OFT's action head: `discrete` picks among action tokens, and `l1` is the regression head."""
    proprio: bool = False
    """Whether the network gets a token for the robot's state."""
    stop_token: bool = True
    """Whether the sequence ends with a stop token, as OFT's authors have it. RLinf's LIBERO and ManiSkill recipes leave
    it out."""
    log_std: Annotated[float, within(-10, 3)] = -2.5
    """The logarithm of the standard deviation, in normalised units, that RL starts with for its Gaussian around the L1
    head."""

    network = "triga_embodied.vla.openvla.oft:OFT"
    exported_keys: ClassVar[tuple[str, ...]] = (*VLAConfig.exported_keys, "horizon", "head", "proprio", "stop_token")

    @property
    def uses_state(self) -> bool:
        return self.proprio

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        yield from super().unused_keys(config)
        if self.head != "l1" and not self._is_export():
            yield "policy.log_std", f"policy.head={self.head}"


@dataclass
class Pi0Config(SteerableConfig, VLAConfig):
    name: str = "pi0"
    freeze: Freeze = "backbone"
    cameras: Cameras = 2
    resize: Resize = "pad"
    normalize: Normalize = "std"
    tokenizer: str | None = None
    """The prompt's tokenizer, as a file, a folder or a hub name. Unset, it is the checkpoint's own, or else
    PaliGemma's, as openpi finds it."""
    horizon: Count = 50
    """The number of actions that one pass predicts, of which the first `env.chunk` run."""
    denoise_steps: Count = 10
    """The number of denoising steps that turn noise into a chunk of actions."""
    noise: Annotated[str, one_of("flow_sde", "flow_noise")] = "flow_sde"
    """How RL explores: `flow_sde` adds noise of a fixed level in one denoising step, and `flow_noise` adds learned
    noise in every step. `rollout.temperature` scales either."""
    noise_level: Positive = 0.5
    """The level of the noise that `policy.noise=flow_sde` adds."""
    min_std: Positive = 0.08
    """The least standard deviation of the noise that `policy.noise=flow_noise` learns, unless the checkpoint has its
    own bounds."""
    max_std: Positive = 0.16
    """The greatest standard deviation of the noise that `policy.noise=flow_noise` learns, unless the checkpoint has its
    own bounds."""
    value_from: ValueFrom = "expert"
    """What the critic reads: the action expert's states, or the mean of the image and text prefix. `padded_prefix` also
    averages over the padding, as a value head that RLinf trained for π0.5 expects."""

    network = "triga_embodied.vla.pi0.model:Pi0"
    flow_builder = VLAConfig.builder
    trained_by: ClassVar[tuple[Family, ...]] = (*VLAConfig.trained_by, "dsrl")
    sampling_keys = ("denoise_steps", "noise", "noise_level")
    exported_keys: ClassVar[tuple[str, ...]] = (*VLAConfig.exported_keys, "horizon", "value_from")
    eps: ClassVar[float] = 1e-6
    pads_actions: ClassVar[bool] = True
    signature_module: ClassVar[str] = "state_proj"
    max_prompt_tokens: ClassVar[int] = 48
    """The most tokens in a prompt."""

    @property
    def uses_state(self) -> bool:
        return True

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        return (*super().inherited_keys, *STEERING_KEYS)

    def frozen(self) -> Pi0Config:
        return replace(self, lora_rank=0, noise="flow_sde")

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        yield from self.validate_steering(config)
        if self.min_std > self.max_std:
            yield f"policy.min_std={self.min_std} is more than policy.max_std={self.max_std}."

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        yield from super().unused_keys(config)
        yield from self.unused_steering_keys(config)
        if self.steers(config):
            unused = ("lora_rank", "freeze", "noise", "noise_level", "min_std", "max_std")
            yield from ((f"policy.{key}", "algorithm=dsrl") for key in unused)
            return
        learned = ("policy.min_std", "policy.max_std", "algorithm.entropy_coef")
        for key in learned if self.noise == "flow_sde" else ("policy.noise_level",):
            yield key, f"policy.noise={self.noise}"

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {"policy.tokenizer": self.tokenizer}


@dataclass
class Pi05Config(Pi0Config):
    name: str = "pi05"
    normalize: Normalize = "quantiles"
    value_from: ValueFrom = "prefix"
    state_in_prompt: bool = True
    """Whether the robot's state is written into the prompt. Without that, the network does not see the state."""

    exported_keys: ClassVar[tuple[str, ...]] = (*Pi0Config.exported_keys, "state_in_prompt")
    signature_module: ClassVar[str] = "time_mlp_in"
    max_prompt_tokens: ClassVar[int] = 200

    @property
    def uses_state(self) -> bool:
        return self.state_in_prompt


FAMILIES = (OpenVLAConfig, OFTConfig, Pi0Config, Pi05Config)
