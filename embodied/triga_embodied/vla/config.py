"""The settings of the published VLAs. Nothing here imports torch."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from triga import exports, recipes
from triga.config import Config, ExportOptions, Footprint
from triga.schema import Count, Natural, OptionalCount, Positive, above, one_of, violations, within
from triga_embodied.base import RobotPolicyConfig
from triga_embodied.vla import files
from triga_envs import UserError
from triga_envs.errors import first_line

if TYPE_CHECKING:
    from torch import Tensor

    from triga.device import Compute
    from triga_embodied.vla.base import VLA
    from triga_embodied.vla.checkpoint import Checkpoint
    from triga_envs import Spec

log = logging.getLogger("triga.vla")

Freeze = Annotated[str, one_of("nothing", "vision", "backbone")]
Resize = Annotated[str, one_of("jpeg_lanczos", "bicubic", "pillow", "pad")]
Normalize = Annotated[str, one_of("quantiles", "extremes", "std")]
Cameras = Annotated[int, within(1, 3)]
ValueFrom = Annotated[str, one_of("expert", "prefix", "padded_prefix")]


@dataclass
class VLAConfig(RobotPolicyConfig):
    path: str = MISSING
    """A hub name or a folder. `BASE+ADAPTER` merges a PEFT adapter into it."""
    lora_rank: Natural = 0
    """0 trains all that is not frozen. Otherwise each of its linear layers gets an adapter."""
    lora_alpha: Annotated[float | None, above(0)] = None
    """Unset, the rank."""
    freeze: Freeze = "nothing"
    """`vision` is the towers. `backbone` is all but OpenVLA's heads, or all but π0's expert."""
    compile: bool = False
    """Compile the steps of decoding, and on a GPU replay them as CUDA graphs. Each new shape takes a while at first."""
    instruction: str | None = None
    """In place of the environment's."""
    conventions: Annotated[str, one_of("checkpoint", "config")] = "checkpoint"
    """Whose hold, where `path` is an export that records its own."""

    cameras: Cameras = 1
    """The main one, then the wrists'."""
    rotate: bool = False
    """Show the network frames that are upside down. A simulator's own are set upright in any case."""
    resize: Resize = "pillow"
    """The authors' on LIBERO, RLinf's, OpenVLA's processor's, or openpi's."""
    crop: Annotated[float, within(0.1, 1)] = 1.0
    """The share of the area to keep, at the centre."""
    statistics: str = "checkpoint"
    """Or a JSON file; `fit`, to measure them on env=demonstrations; or `unit`, to scale nothing."""
    statistics_key: str | None = None
    """OpenVLA's data set name or openpi's asset id. Unset, the only one there is."""
    normalize: Normalize = "quantiles"
    """By `quantiles`, `extremes` or `std`."""
    delta_dims: Natural = 0
    """The first dimensions of an action, to which the state is added."""
    action_dims: list[int] | None = None
    """The network's dimensions that the robot takes. Unset, all."""
    state_dims: list[int] | None = None
    """The state's dimensions that the network takes. Unset, all."""
    gripper: Annotated[str, one_of("none", "libero", "bridge")] = "none"
    """Turn a last dimension of 0 for closed and 1 for open into that simulator's command."""

    travels: ClassVar[tuple[str, ...]] = (
        *("cameras", "rotate", "resize", "crop", "statistics", "statistics_key"),
        *("normalize", "delta_dims", "action_dims", "state_dims", "gripper"),
    )
    """The conventions: settings that the weights were trained with, and that an export records."""
    eps: ClassVar[float] = 1e-8
    """Added to each range of the statistics."""
    pads: ClassVar[bool] = False
    """Whether the network pads state and actions to a size of its own."""
    mark: ClassVar[str] = "vision_backbone"
    """A module that this family's checkpoints have."""

    @property
    def predicts(self) -> int | None:
        """Actions in one pass. None is `env.chunk`."""
        return getattr(self, "horizon", 1)

    @property
    def sees_state(self) -> bool:
        return False

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from files.faults(self.path)
        if not getattr(config.env, "pixels", True):
            yield f"policy={self.name} needs a camera. Set env.pixels=true."
        if self.statistics == "fit" and config.env.name != "demonstrations" and not self._recorded():
            yield "policy.statistics=fit needs env=demonstrations. For a scripted expert, set policy.statistics=unit."
        if self.statistics not in ("checkpoint", "fit", "unit") and not Path(self.statistics).expanduser().is_file():
            yield f"policy.statistics={self.statistics} is not a file, nor one of: checkpoint, fit, unit."
        if {"", ".."} & set((self.statistics_key or "none").split("/")):
            yield f"policy.statistics_key={self.statistics_key} is not a name. A file goes in policy.statistics."
        for key in ("action_dims", "state_dims"):
            if (dims := getattr(self, key)) is not None and (len(set(dims)) < max(1, len(dims)) or min(dims) < 0):
                yield f"policy.{key}={dims} must list different dimensions, counted from 0."

    def idle(self, config: Config) -> Iterator[tuple[str, str]]:
        if not self.lora_rank:
            yield "policy.lora_alpha", "policy.lora_rank=0"

    def paths(self) -> dict[str, str | None]:
        parts = zip(("policy.path", "policy.path's adapter"), files.parts(self.path), strict=False)
        return dict([*parts, ("policy.statistics", self.statistics)])

    def footprint(self, config: Config) -> Footprint:
        from triga_embodied.vla.footprint import estimate

        return estimate(self._settled(Path(files.parts(self.path)[0]).expanduser()), config)

    def build(self, config: Config, spec: Spec, compute: Compute) -> VLA:
        from triga_embodied.vla.checkpoint import Checkpoint

        checkpoint = Checkpoint(self.path)
        if not checkpoint.has(self.mark):
            kinds = [kind.name for kind in FAMILIES if checkpoint.has(kind.mark)]
            hint = f"Use a recipe for policy={' or '.join(kinds)}." if kinds else f"It has no {self.mark}."
            raise UserError(f"policy.path={self.path} is not a checkpoint of policy={self.name}. {hint}")
        return self._settled(checkpoint.folder, "instruction" in spec.shapes).assemble(
            config, spec, checkpoint, compute
        )

    def assemble(self, config: Config, spec: Spec, checkpoint: Checkpoint, compute: Compute) -> VLA:
        raise NotImplementedError

    def export(
        self, config: Config, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions
    ) -> dict[str, Any]:
        import torch

        from triga.device import Compute
        from triga_embodied.vla import export

        if options.adapter:
            raise UserError(f"policy={self.name} is exported with its adapters merged. Leave out --adapter.")
        policy = self.build(config, spec, Compute(torch.device("meta"), torch.float32))
        export.write(policy, trained, folder, getattr(torch, options.dtype))
        settings = replace(policy.settings, statistics="checkpoint", statistics_key=policy.robot.key)
        recorded = {key: getattr(settings, key) for key in ("name", "instruction", *self.travels)} | {"path": "."}
        return recorded | ({"horizon": policy.horizon} if "horizon" in recorded else {})

    def reopen(self, folder: Path, typed: Collection[str]) -> None:
        """The conventions are already these settings. The weights load as any checkpoint's do."""
        self.path, self.conventions = str(folder), "config"

    def _recorded(self) -> bool:
        return self.conventions == "checkpoint" and Path(files.parts(self.path)[0], exports.CARD).expanduser().exists()

    def _settled(self, folder: Path, instructed: bool = True) -> Self:
        """With the conventions of the export in `folder`, if it is one; and its instruction, if there is no other."""
        card = exports.read_card(folder) if self.conventions == "checkpoint" else None
        if card is None:
            return self
        if (name := card["policy"].get("name")) != self.name:
            raise UserError(
                f"policy.path={self.path} is an export of policy={name}, and not of policy={self.name}. "
                "To read its weights all the same, set policy.conventions=config."
            )
        keys = (*self.travels, *["instruction"] * (self.instruction is None and not instructed))
        recorded = {key: card["policy"][key] for key in keys if key in card["policy"]}
        try:
            settled: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(self), recorded))
        except OmegaConfBaseException as error:
            raise UserError(f"{folder / exports.CARD} is damaged: {first_line(error)}.") from None
        if fault := next(violations(settled, "policy."), None):
            raise UserError(f"{folder / exports.CARD} is damaged: {fault}")
        overruled = [
            f"policy.{key}={value} (not {mine})"
            for key, value in recorded.items()
            if (mine := getattr(self, key)) not in (value, None) and f"{mine}_no_noops" != value
        ]
        if overruled:
            log.warning(f"{self.path} brings its own {', '.join(overruled)}. policy.conventions=config ignores them.")
        return settled


@dataclass
class OpenVLAConfig(VLAConfig):
    name: str = "openvla"

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from super().conflicts(config)
        if getattr(config.env, "chunk", 1) > 1:
            yield "policy=openvla predicts one action at a time. Set env.chunk=1."

    def assemble(self, config: Config, spec: Spec, checkpoint: Checkpoint, compute: Compute) -> VLA:
        from triga_embodied.vla.openvla import OpenVLA

        return OpenVLA(self, config, spec, checkpoint, compute)


@dataclass
class OFTConfig(VLAConfig):
    name: str = "openvla_oft"
    horizon: OptionalCount = None
    """Actions predicted, of which `env.chunk` run. Unset, as many."""
    head: Annotated[str, one_of("discrete", "l1")] = "discrete"
    """`discrete` or `l1`."""
    proprio: bool = False
    """A token for the robot's state."""
    stop_token: bool = True
    """End the sequence as the authors do. RLinf's LIBERO and ManiSkill recipes leave it out."""
    log_std: Annotated[float, within(-10, 3)] = -2.5
    """Of the Gaussian that RL puts around the L1 head, at the start, in normalised units."""

    travels: ClassVar[tuple[str, ...]] = (*VLAConfig.travels, "horizon", "head", "proprio", "stop_token")

    @property
    def sees_state(self) -> bool:
        return self.proprio

    def idle(self, config: Config) -> Iterator[tuple[str, str]]:
        yield from super().idle(config)
        yield "policy.compile", "policy=openvla_oft, which decides in one pass"
        if self.head != "l1" and not self._recorded():
            yield "policy.log_std", f"policy.head={self.head}"

    def assemble(self, config: Config, spec: Spec, checkpoint: Checkpoint, compute: Compute) -> VLA:
        from triga_embodied.vla.oft import OFT

        return OFT(self, config, spec, checkpoint, compute)


@dataclass
class Pi0Config(VLAConfig):
    name: str = "pi0"
    freeze: Freeze = "backbone"
    cameras: Cameras = 2
    resize: Resize = "pad"
    normalize: Normalize = "std"
    tokenizer: str | None = None
    """A file, a folder or a hub name. Unset, the checkpoint's own, or else PaliGemma's, as openpi finds it."""
    horizon: Count = 50
    """Actions predicted, of which `env.chunk` run."""
    denoise_steps: Count = 10
    """From noise to a chunk."""
    noise: Annotated[str, one_of("flow_sde", "flow_noise")] = "flow_sde"
    """Noise of a fixed level in one step, or learned noise in every step. `rollout.temperature` scales either."""
    noise_level: Positive = 0.5
    """Of `flow_sde`."""
    min_std: Positive = 0.08
    """The least noise of `flow_noise`."""
    max_std: Positive = 0.16
    """The bounds of the learned noise, unless the checkpoint has its own."""
    value_from: ValueFrom = "expert"
    """`padded_prefix` also averages over the padding, as a value head that RLinf trained for π0.5 expects."""

    travels: ClassVar[tuple[str, ...]] = (*VLAConfig.travels, "horizon", "value_from")
    eps: ClassVar[float] = 1e-6
    pads: ClassVar[bool] = True
    mark: ClassVar[str] = "state_proj"
    longest: ClassVar[int] = 48
    """Tokens in a prompt."""

    @property
    def sees_state(self) -> bool:
        return True

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from super().conflicts(config)
        if self.min_std > self.max_std:
            yield f"policy.min_std={self.min_std} is more than policy.max_std={self.max_std}."

    def idle(self, config: Config) -> Iterator[tuple[str, str]]:
        yield from super().idle(config)
        learned = ("policy.min_std", "policy.max_std", "algorithm.entropy_coef")
        for key in learned if self.noise == "flow_sde" else ("policy.noise_level",):
            yield key, f"policy.noise={self.noise}"

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {"policy.tokenizer": self.tokenizer}

    def assemble(self, config: Config, spec: Spec, checkpoint: Checkpoint, compute: Compute) -> VLA:
        from triga_embodied.vla.pi0 import Pi0

        return Pi0(self, config, spec, checkpoint, compute)

    def export(
        self, config: Config, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions
    ) -> dict[str, Any]:
        sampling = {key: getattr(self, key) for key in ("denoise_steps", "noise", "noise_level")}
        return super().export(config, spec, trained, folder, options) | sampling


@dataclass
class Pi05Config(Pi0Config):
    name: str = "pi05"
    normalize: Normalize = "quantiles"
    """By `quantiles`, `extremes` or `std`."""
    value_from: ValueFrom = "prefix"
    state_in_prompt: bool = True
    """Without it, the network does not see the state."""

    travels: ClassVar[tuple[str, ...]] = (*Pi0Config.travels, "state_in_prompt")
    mark: ClassVar[str] = "time_mlp_in"
    longest: ClassVar[int] = 200

    @property
    def sees_state(self) -> bool:
        return self.state_in_prompt


FAMILIES = (OpenVLAConfig, OFTConfig, Pi0Config, Pi05Config)
for _family in FAMILIES:
    recipes.register("policy", _family)
