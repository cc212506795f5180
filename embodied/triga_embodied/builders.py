"""Building, exporting and serving each robot policy."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from triga.builders import Address, ExportOptions, Footprint, PolicyBuilder, PolicySettings
from triga.config import Config, PolicyConfig
from triga.results import exports
from triga_embodied.config import CNNConfig, GaussianConfig, MLPConfig, OwnConfig, SmallConfig, SmallVLAConfig
from triga_embodied.steering import STEERING_KEYS, SteerableConfig
from triga_embodied.validation import check_squashed_range
from triga_embodied.vla import footprint
from triga_embodied.vla.checkpoints import files, lerobot
from triga_embodied.vla.config import VLAConfig
from triga_embodied.vla.conventions import with_recorded_conventions
from triga_embodied.vla.families import FAMILIES
from triga_envs import plugins
from triga_envs.errors import UserError, suggest

if TYPE_CHECKING:
    from torch import Tensor

    from triga.device import Compute
    from triga.policy import Policy
    from triga.rollout.engine import Engine
    from triga_embodied.vla.base import VLA
    from triga_embodied.vla.checkpoints.checkpoint import Checkpoint
    from triga_envs import Spec

GaussianSettings = TypeVar("GaussianSettings", bound=GaussianConfig)
SmallSettings = TypeVar("SmallSettings", bound=SmallConfig)
_STEERING = "steering"
"""The folder, in an export, of DSRL's actor. Beside the flow's own weights, it would be taken for a shard of them."""


class RobotPolicyBuilder(PolicyBuilder[PolicySettings]):
    """The base of the robot policies' builders, which all serve openpi's protocol."""

    def serve(self, address: Address, load: Callable[[], tuple[Spec, Policy, Engine]]) -> None:
        from triga_embodied.server import serve

        asyncio.run(serve(self.config, *load(), address))

    def for_inference(self, load: Callable[[], tuple[Spec, Policy, Engine]], export: Callable[[], Path]) -> Any:
        from triga_embodied.inference import RobotPolicy

        return RobotPolicy(self.config, *load())


class GaussianBuilder(RobotPolicyBuilder[GaussianSettings]):
    """The base of the builders of the small policies and of your own."""

    @property
    def resolved(self) -> GaussianSettings:
        """The settings, with `policy.squash` as the algorithm needs it if it is unset."""
        return replace(self.settings, squash=self.settings.is_squashed(self.config))

    def build_untrained(self, spec: Spec) -> Policy:
        raise NotImplementedError

    def build(self, spec: Spec, compute: Compute) -> Policy:
        from triga_embodied.policies.warm_start import load_weights

        policy = self.build_untrained(spec)
        if self.resolved.squash:
            check_squashed_range(spec, self.config.run)
        if self.settings.weights:
            load_weights(policy, self.resolved, spec, self.config.run)
        return policy

    def check_teacher(self, teacher: PolicyConfig) -> None:
        is_squashed = bool(getattr(teacher, "squash", False))
        if self.config.collecting.teacher_scores and is_squashed != self.resolved.squash:
            raise UserError(
                "one of student and teacher is squashed, so their log-probs cannot be compared. Give the student "
                f"'policy.squash={str(is_squashed).lower()}'."
            )

    def footprint(self) -> Footprint | None:
        """Count two perceptrons. What the environment adds to them is small beside a worker's process."""
        width = self.settings.width
        return Footprint(trainable=4 * width**2, activations_per_token=width, cache_per_decision=4 * width)

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        from triga.policy import is_critic

        without_critic = {name: tensor for name, tensor in trained.items() if not is_critic(name)}
        _write_whole(self.settings, without_critic, folder, options)
        left_out = ("compile", "weights") if self.resolved.squash else ("compile", "weights", "squash")
        return {key: value for key, value in asdict(self.resolved).items() if key not in left_out}


def _write_whole(settings: PolicyConfig, tensors: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> None:
    from triga.training import store

    if options != ExportOptions():
        raise UserError(f"policy={settings.name} is exported whole and in float32. Leave out --dtype and --adapter.")
    store.write(folder / "policy.safetensors", tensors)


class SmallBuilder(GaussianBuilder[SmallSettings]):
    """The base of the builders of the small policies that Triga ships."""

    def check_teacher(self, teacher: PolicyConfig) -> None:
        super().check_teacher(teacher)
        if self.config.collecting.teacher_scores and (head := getattr(teacher, "head", "gaussian")) != "gaussian":
            raise UserError(f"the teacher has policy.head={head}, which cannot score actions. Use algorithm=dagger.")

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        from triga.device import Compute

        if not trained:  # It was frozen whole, under DSRL's actor.
            trained = self.build(spec, Compute.detect("float32", gpu=False)).tensors()
        left_out = {"steer", *STEERING_KEYS, *self.settings.other_heads_keys}
        return {
            key: value for key, value in super().export(spec, trained, folder, options).items() if key not in left_out
        }

    def open_export(self, folder: Path, typed: Collection[str]) -> Path | None:
        if not self.settings.steer:
            return folder
        self.settings.weights = str(folder)
        return None


class MLPBuilder(SmallBuilder[MLPConfig]):
    """The builder of `policy=mlp`."""

    def build_untrained(self, spec: Spec) -> Policy:
        from triga_embodied.policies.mlp import MLP

        return MLP(self.resolved, spec, critic=self.config.algorithm.critic)


class CNNBuilder(SmallBuilder[CNNConfig]):
    """The builder of `policy=cnn`."""

    def build_untrained(self, spec: Spec) -> Policy:
        from triga_embodied.policies.cnn import CNN

        return CNN(self.resolved, spec, critic=self.config.algorithm.critic)

    def footprint(self) -> Footprint:
        """Count one camera of 128 pixels a side, unless `env.image_size` says otherwise."""
        side, channels = getattr(self.config.env, "image_size", 128), self.settings.channels
        activations = 3 * side**2 + sum(channels) * (side // 4) ** 2
        trainable = 256 * channels[-1] * (side // 8) ** 2 + 1024 * self.settings.width
        return Footprint(trainable=trainable, activations_per_token=activations, cache_per_decision=activations)


class SmallVLABuilder(SmallBuilder[SmallVLAConfig]):
    """The builder of `policy=smallvla`."""

    def build_untrained(self, spec: Spec) -> Policy:
        from triga_embodied.policies.smallvla import SmallVLA

        return SmallVLA(self.resolved, spec, critic=self.config.algorithm.critic)


class OwnBuilder(GaussianBuilder[OwnConfig]):
    """The builder of `policy=own`, which loads a user's class."""

    def footprint(self) -> None:
        return None

    def build_untrained(self, spec: Spec) -> Policy:
        from triga.policy import Policy

        source, _, name = self.settings.id.rpartition(":")
        module = plugins.load("policy.id", source)
        arguments = {"critic": self.config.algorithm.critic, **self.settings.kwargs}
        if not callable(make := getattr(module, name, None)):
            known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            raise UserError(f"policy.id: {source} has no class {name}. {suggest(name, known)}")
        try:
            inspect.signature(make).bind(self.settings, spec, **arguments)
        except TypeError as error:
            raise UserError(f"policy.id: {name}(config, spec, critic=..., **policy.kwargs) fails: {error}.") from None
        if not isinstance(policy := make(self.resolved, spec, **arguments), Policy):
            raise UserError(f"policy.id: {name} gave a {type(policy).__name__}, and not a triga.policy.Policy.")
        if not hasattr(policy, "max_tokens"):
            raise UserError(f"policy.id: {name} must set max_tokens, the most tokens that a decision can have.")
        return policy

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        """Export its frozen parameters too, since they may have been drawn from the run's seed."""
        from triga.device import Compute
        from triga.workers.roles import build_policy

        built = build_policy(self.config, spec, Compute.detect("float32", gpu=False))
        return super().export(spec, {**dict(built.named_parameters()), **trained}, folder, options)

    def open_export(self, folder: Path, typed: Collection[str]) -> Path:
        if "policy.id" not in typed:
            code = self.settings.id
            raise UserError(f"{folder} needs the code {code}. If you trust that, add policy.id={code}")
        return folder


class VLABuilder(RobotPolicyBuilder[VLAConfig]):
    """The builder of every published VLA."""

    def footprint(self) -> Footprint:
        folder = Path(files.parts(self.settings.path)[0]).expanduser()
        return footprint.estimate(with_recorded_conventions(self.settings, self.config, folder), self.config)

    def build(self, spec: Spec, compute: Compute) -> VLA:
        from triga_embodied.vla.checkpoints.checkpoint import Checkpoint

        checkpoint = Checkpoint(self.settings.path)
        self._check_family(checkpoint)
        if "unused_weights" not in self.config.run.allow and checkpoint.has_unmerged_adapter():
            path = self.settings.path
            reason = f"{path} has a lora_adapter that is not merged into its weights. Set policy.path={path}+{path}."
            self.config.run.refuse_unless("unused_weights", reason)
        settings = with_recorded_conventions(self.settings, self.config, checkpoint.folder, spec.shapes)
        return resolve_name(settings.network)(settings, self.config, spec, checkpoint, compute)

    def _check_family(self, checkpoint: Checkpoint) -> None:
        settings = self.settings
        if kind := lerobot.policy_type(checkpoint.folder):
            fitting = [family.name for family in FAMILIES if family.name == kind]
            reason = f"It is LeRobot's {kind}, which Triga does not have."
        else:
            fitting = [family.name for family in FAMILIES if any(map(checkpoint.has, family.signature_modules))]
            reason = f"It has no {settings.signature_modules[0]}."
        if settings.name not in fitting:
            hint = f"Use a recipe for policy={' or '.join(fitting)}." if fitting else reason
            raise UserError(f"policy.path={settings.path} is not a checkpoint of policy={settings.name}. {hint}")

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        import torch

        from triga.device import Compute
        from triga_embodied.vla import export

        if options.adapter:
            raise UserError(f"policy={self.settings.name} is exported with its adapters merged. Leave out --adapter.")
        policy = self.build(spec, Compute(torch.device("meta"), torch.float32))
        if not trained:  # It was frozen whole, under DSRL's actor.
            policy.requires_grad_(False)
        export.write(policy, trained, folder, getattr(torch, options.dtype))
        settings = replace(policy.settings, path=".", statistics="checkpoint", statistics_key=policy.robot.key)
        keys = ("name", "instruction", *settings.exported_keys, "path", *settings.sampling_keys)
        values = asdict(settings) | {"horizon": settings.action_horizon or policy.horizon}
        values["action_units"] = policy.robot.action_units
        return {key: values[key] for key in keys}

    def open_export(self, folder: Path, typed: Collection[str]) -> None:
        """Point `policy.path` at an export.

        The settings already are the export's conventions, and its weights load as any checkpoint's do.
        """
        self.settings.path = str(folder)
        self.settings.conventions = "config"


def steerable(settings: SteerableConfig, config: Config) -> PolicyBuilder[Any]:
    """Return the builder of a flow policy: under DSRL's actor, or by itself."""
    if settings.steers(config):
        return SteeredBuilder(settings, config)
    if folder := _export_with_actor(settings):
        reason = f"{folder} holds DSRL's actor, which only algorithm=dsrl uses. Without it, the flow is as it was."
        config.run.refuse_unless("unsteered", reason)
    return resolve_name(settings.own_builder)(settings, config)


class SteeredBuilder(RobotPolicyBuilder[SteerableConfig]):
    """The builder of a flow policy under DSRL's actor.

    An export is the flow's own, with the actor in a folder of its own.
    """

    @property
    def _flow(self) -> PolicyBuilder[Any]:
        return resolve_name(self.settings.own_builder)(self.settings.frozen(), self.config)

    def build(self, spec: Spec, compute: Compute) -> Policy:
        import torch

        from triga.training import store
        from triga_embodied.policies.steered import Steered

        flow = self._flow.build(spec, compute)
        torch.manual_seed(self.config.run.seed)  # The actor must start alike whether or not the flow was on `meta`.
        policy = Steered(flow, self.settings, spec, holds_flow=compute.device.type != "meta")
        if folder := _export_with_actor(self.settings):
            recorded = (exports.read_card(folder) or {})["policy"]
            for key in (*STEERING_KEYS, "denoise_steps"):
                if recorded[key] != getattr(self.settings, key):
                    raise UserError(f"the actor in {folder} was trained with policy.{key}={recorded[key]}. Set that.")
            store.fill(policy.tensors(), store.load(folder / _STEERING, "policy"))
        return policy

    def footprint(self) -> Footprint | None:
        if (flow := self._flow.footprint()) is None:
            return None
        actor = 2 * self.settings.steer_width**2
        return Footprint(actor, cache_per_decision=flow.cache_per_decision, engine_only=flow.trainable + flow.frozen)

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        from triga.training import store

        keys = self._flow.export(spec, {}, folder, options)
        lerobot.keep_from_lerobot(folder, ["DSRL's actor"])
        (folder / _STEERING).mkdir()
        store.write(folder / _STEERING / "policy.safetensors", trained)
        return keys | {"steer": True} | {key: getattr(self.settings, key) for key in STEERING_KEYS}

    def open_export(self, folder: Path, typed: Collection[str]) -> Path | None:
        return resolve_name(self.settings.own_builder)(self.settings, self.config).open_export(folder, typed)


def _export_with_actor(settings: SteerableConfig) -> Path | None:
    """Return the folder that the policy starts from, if that is the export of a DSRL run."""
    folder = Path(str(getattr(settings, settings.weights_key))).expanduser()
    return folder if (folder / _STEERING).is_dir() and exports.read_card(folder) else None
