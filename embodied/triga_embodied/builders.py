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
from triga_embodied.config import GaussianConfig, MLPConfig, OwnConfig, SmallVLAConfig
from triga_embodied.vla import footprint
from triga_embodied.vla.checkpoints import files
from triga_embodied.vla.config import FAMILIES, VLAConfig
from triga_embodied.vla.conventions import with_recorded_conventions
from triga_envs import plugins
from triga_envs.errors import UserError, suggest

if TYPE_CHECKING:
    from torch import Tensor

    from triga.device import Compute
    from triga.policy import Policy
    from triga.rollout.engine import Engine
    from triga_embodied.vla.base import VLA
    from triga_envs import Spec

GaussianSettings = TypeVar("GaussianSettings", bound=GaussianConfig)


class RobotPolicyBuilder(PolicyBuilder[PolicySettings]):
    def serve(self, address: Address, load: Callable[[], tuple[Spec, Policy, Engine]]) -> None:
        from triga_embodied.server import serve

        asyncio.run(serve(self.config, *load(), address))

    def for_inference(self, load: Callable[[], tuple[Spec, Policy, Engine]], export: Callable[[], Path]) -> Any:
        from triga_embodied.inference import RobotPolicy

        return RobotPolicy(self.config, *load())


class GaussianBuilder(RobotPolicyBuilder[GaussianSettings]):
    def build_untrained(self, spec: Spec) -> Policy:
        raise NotImplementedError

    def build(self, spec: Spec, compute: Compute) -> Policy:
        from triga_embodied.policies.warm_start import load_weights

        policy = self.build_untrained(spec)
        if self.settings.weights:
            load_weights(policy, self.settings, spec, self.config.run)
        return policy

    def footprint(self) -> Footprint | None:
        """Count two perceptrons. What the environment adds to them is small beside a worker's process."""
        width = self.settings.width
        return Footprint(trainable=4 * width**2, activations_per_token=width, cache_per_decision=4 * width)

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        from triga.training import store

        if options != ExportOptions():
            name = self.settings.name
            raise UserError(f"policy={name} is exported whole and in float32. Leave out --dtype and --adapter.")
        without_critic = {name: tensor for name, tensor in trained.items() if not name.startswith("value_head.")}
        store.write(folder / "policy.safetensors", without_critic)
        return {key: value for key, value in asdict(self.settings).items() if key not in ("compile", "weights")}


class MLPBuilder(GaussianBuilder[MLPConfig]):
    def build_untrained(self, spec: Spec) -> Policy:
        from triga_embodied.policies.mlp import MLP

        return MLP(self.settings, spec, critic=self.config.algorithm.critic)


class SmallVLABuilder(GaussianBuilder[SmallVLAConfig]):
    def build_untrained(self, spec: Spec) -> Policy:
        from triga_embodied.policies.smallvla import SmallVLA

        return SmallVLA(self.settings, spec, critic=self.config.algorithm.critic)


class OwnBuilder(GaussianBuilder[OwnConfig]):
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
        if not isinstance(policy := make(self.settings, spec, **arguments), Policy):
            raise UserError(f"policy.id: {name} gave a {type(policy).__name__}, and not a triga.policy.Policy.")
        return policy

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        """Export its frozen parameters too, since they may have been drawn from the run's seed."""
        from triga.device import Compute
        from triga.runtime.roles import build_policy

        built = build_policy(self.config, spec, Compute.detect("float32", gpu=False))
        return super().export(spec, {**dict(built.named_parameters()), **trained}, folder, options)

    def open_export(self, folder: Path, typed: Collection[str]) -> Path:
        if "policy.id" not in typed:
            code = self.settings.id
            raise UserError(f"{folder} needs the code {code}. If you trust that, add policy.id={code}")
        return folder


class VLABuilder(RobotPolicyBuilder[VLAConfig]):
    def footprint(self) -> Footprint:
        folder = Path(files.parts(self.settings.path)[0]).expanduser()
        return footprint.estimate(with_recorded_conventions(self.settings, folder), self.config)

    def build(self, spec: Spec, compute: Compute) -> VLA:
        from triga_embodied.vla.checkpoints.checkpoint import Checkpoint

        settings = self.settings
        checkpoint = Checkpoint(settings.path)
        if not checkpoint.has(settings.signature_module):
            fitting = " or ".join(family.name for family in FAMILIES if checkpoint.has(family.signature_module))
            hint = f"Use a recipe for policy={fitting}." if fitting else f"It has no {settings.signature_module}."
            raise UserError(f"policy.path={settings.path} is not a checkpoint of policy={settings.name}. {hint}")
        settings = with_recorded_conventions(settings, checkpoint.folder, "instruction" in spec.shapes)
        return resolve_name(settings.network)(settings, self.config, spec, checkpoint, compute)

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        import torch

        from triga.device import Compute
        from triga_embodied.vla import export

        if options.adapter:
            raise UserError(f"policy={self.settings.name} is exported with its adapters merged. Leave out --adapter.")
        policy = self.build(spec, Compute(torch.device("meta"), torch.float32))
        export.write(policy, trained, folder, getattr(torch, options.dtype))
        settings = replace(policy.settings, path=".", statistics="checkpoint", statistics_key=policy.robot.key)
        keys = ("name", "instruction", *settings.exported_keys, "path", *settings.sampling_keys)
        return {key: policy.horizon if key == "horizon" else getattr(settings, key) for key in keys}

    def open_export(self, folder: Path, typed: Collection[str]) -> None:
        """Point `policy.path` at an export.

        The settings already are the export's conventions, and its weights load as any checkpoint's do.
        """
        self.settings.path = str(folder)
        self.settings.conventions = "config"
