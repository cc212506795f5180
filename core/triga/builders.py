"""From a section of the settings to the part that it describes: an environment, a policy, an engine or a trainer.

Each section names its builder. Builders import torch only inside the methods that need it, so `triga plan` loads none.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from triga.config import (
    Config,
    EngineConfig,
    EnvConfig,
    HFEngineConfig,
    PolicyConfig,
    TorchTrainerConfig,
    TrainerConfig,
)
from triga_envs.errors import UserError

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager
    from pathlib import Path

    from torch import Tensor

    from triga.batch import Batch
    from triga.device import Compute
    from triga.policy import Policy
    from triga.ragged import Columns
    from triga.rollout.engine import Engine
    from triga.stored_inputs import Workload
    from triga.training.protocol import Trainer
    from triga_envs import Env, Spec

Settings = TypeVar("Settings")
EnvSettings = TypeVar("EnvSettings", bound=EnvConfig)
PolicySettings = TypeVar("PolicySettings", bound=PolicyConfig)
EngineSettings = TypeVar("EngineSettings", bound=EngineConfig)
TrainerSettings = TypeVar("TrainerSettings", bound=TrainerConfig)


def env(config: Config) -> EnvBuilder[Any]:
    return resolve_name(config.env.builder)(config.env, config)


def policy(config: Config) -> PolicyBuilder[Any]:
    return resolve_name(config.policy.builder)(config.policy, config)


def engine(config: Config) -> EngineBuilder[Any]:
    return resolve_name(config.engine.builder)(config.engine, config)


def trainer(config: Config) -> TrainerBuilder[Any]:
    return resolve_name(config.trainer.builder)(config.trainer, config)


@dataclass(frozen=True)
class Builder(Generic[Settings]):
    """The base of the classes that make one part of a run from its section of the settings."""

    settings: Settings
    """The builder's own section of `config`."""
    config: Config


@dataclass(frozen=True)
class EnvResources:
    """What one environment gets. It is one of its worker's `shards`, which share the `cores` and any `gpu`."""

    slots: int
    shards: int = 1
    cores: int = 1
    gpu: bool = False
    evaluation_only: bool = False
    """Whether it will run only held-out episodes, and so need not load its training tasks."""
    keeps_trajectories: bool = False
    """Whether the episodes that it is asked to write out become trajectories, for `triga record`, and not videos."""


class EnvBuilder(Builder[EnvSettings]):
    """The base of the builders that start an environment, and say what memory it takes."""

    async def start(self, resources: EnvResources) -> Env:
        raise NotImplementedError

    def read_spec(self) -> Spec:
        """Start one slot in this process, only to see what the environment offers."""

        async def start_and_close() -> Spec:
            started = await self.start(EnvResources(1, gpu=self.settings.uses_gpu))
            await started.close()
            return started.spec

        return asyncio.run(start_and_close())

    def recorded_episodes(self, path: str, spec: Spec) -> Iterator[Batch]:
        """Yield each episode of `replay.demonstrations`, with its final observation if it did not terminate.

        A batch's inputs are the observations as this environment gives them, and the `chunk` that ran.
        """
        raise UserError(f"env={self.settings.name} cannot read replay.demonstrations.")

    def host_bytes(self, slots: int, cores: int, gpu: bool) -> int:
        """Estimate the memory that an env worker, with a `gpu` or without, needs beyond its own process."""
        return 0

    def gpu_bytes(self, slots: int, cores: int) -> int:
        """Estimate what an env worker's simulators keep on a GPU to draw with."""
        return 0


@dataclass(frozen=True)
class Footprint:
    """A policy's size, for `triga plan`. Parameters and activations are both counted in elements."""

    trainable: int
    frozen: int = 0
    largest_block: int = 0
    """The parameters that a sharded trainer gathers at once."""
    tokens: int = 1
    """The tokens in the longest decision."""
    activations_per_token: int = 0
    """What the backward pass keeps for each token."""
    cache_per_decision: int = 0
    """What the engine holds for each decision that it is making."""
    replicated: int = 0
    """The frozen parameters that every rank holds whole."""
    batch_bytes: int = 0
    """The bytes of a step's inputs, if they are large."""
    frozen_features: int = 0
    """The frozen modules' outputs for all of a step's decisions."""
    experts: int = 0
    """The parameters that lie in a mixture's experts."""
    largest_tensor: int = 0
    """The elements of the largest tensor that trains."""
    trains_only_adapters: bool = False
    """Whether LoRA adapters are all that changes its actions, so that a KL reference needs no second model."""
    engine_only: int = 0
    """The frozen parameters, apart from `frozen`, that only the engines hold."""


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `triga export`."""

    dtype: str = "float32"
    adapter: bool = False


KEY_VARIABLE = "TRIGA_API_KEY"
"""The environment variable with the key that a server asks of its clients."""


@dataclass(frozen=True)
class Address:
    """Where `triga serve` listens, and the key that it asks of its clients."""

    host: str
    port: int
    api_key: str | None = None


class PolicyBuilder(Builder[PolicySettings]):
    """The base of the builders that make, size, export and serve a policy."""

    def build(self, spec: Spec, compute: Compute) -> Policy:
        """Build the policy on the CPU. If `compute` names the `meta` device, see `LoadsLazily`."""
        raise NotImplementedError

    @staticmethod
    def workload(inputs: Columns) -> Workload:
        """Estimate what training on each decision costs, in a worker with no policy.

        On Ray this divides the decisions among the ranks. By default all cost alike, and none continues another, so
        override it along with `Policy.cost` or `Policy.continues`.
        """
        from triga.ragged import size
        from triga.training import split

        return split.workload(size(inputs), 1, None, None)

    def check_teacher(self, teacher: PolicyConfig) -> None:
        """Raise a `UserError` if a teacher with these settings would take this policy's tokens to mean other things."""
        return

    def footprint(self) -> Footprint | None:
        """Estimate the policy's size without loading weights or importing torch. Return None if that cannot be done."""
        return None

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        """Fill `folder`, given a checkpoint's `Policy.tensors`. Return the keys under `policy` that load it."""
        raise UserError(f"policy={self.settings.name} cannot be exported.")

    def open_export(self, folder: Path, typed: Collection[str]) -> Path | None:
        """Point the settings, as `export` gave them, at the export. `typed` are the keys that the user has set since.

        Return the folder of a `policy.safetensors` to load once the policy is built, if there is one.
        """
        return folder

    def serve(self, address: Address, load: Callable[[], tuple[Spec, Policy, Engine]]) -> None:
        """Answer clients until stopped. `load` builds the policy with its trained weights."""
        raise UserError(f"policy={self.settings.name} cannot be served.")

    def for_inference(self, load: Callable[[], tuple[Spec, Policy, Engine]], export: Callable[[], Path]) -> Any:
        """Return what `triga.load_policy` gives. `load` is as for `serve`, and `export` gives an export's folder."""
        raise UserError(f"policy={self.settings.name} cannot be loaded by itself.")


class EngineBuilder(Builder[EngineSettings]):
    """The base of the builders that make an engine."""

    def build(self, policy: Policy, compute: Compute) -> Engine:
        """Build an engine around one of Triga's policies."""
        raise UserError(f"engine={self.settings.name} cannot be used here. Set engine=hf.")

    def start(self, compute: Compute, *, sleeps: bool) -> AbstractAsyncContextManager[Engine]:
        """Start a standalone engine, which loads the model by itself."""
        raise NotImplementedError


class HFEngineBuilder(EngineBuilder[HFEngineConfig]):
    """The builder of `engine=hf`."""

    def build(self, policy: Policy, compute: Compute) -> Engine:
        from triga.rollout.engine import HFEngine

        return HFEngine(self.settings, policy, compute)


@dataclass(frozen=True)
class RankMemory:
    """The estimated bytes of one trainer rank: what it always holds, and what an update adds."""

    device: float
    device_update: float
    host: float
    host_update: float


class TrainerBuilder(Builder[TrainerSettings]):
    """The base of the builders that make a trainer's rank, and estimate its memory."""

    def build(self, policy: Policy, compute: Compute) -> Trainer:
        raise NotImplementedError

    def rank_memory(self, size: Footprint, ranks: int, bytes_per_element: int) -> RankMemory:
        """Estimate one rank's memory. `bytes_per_element` is that of the arithmetic's precision."""
        raise NotImplementedError


class TorchTrainerBuilder(TrainerBuilder[TorchTrainerConfig]):
    """The builder of `trainer=fsdp`."""

    def build(self, policy: Policy, compute: Compute) -> Trainer:
        from triga.training.torch_trainer import TorchTrainer

        return TorchTrainer(self.config, policy, compute)

    def rank_memory(self, size: Footprint, ranks: int, bytes_per_element: int) -> RankMemory:
        settings, config = self.settings, self.config
        shards = settings.shards(ranks) if config.algorithm.shards_policy else 1
        weights = 4 * size.trainable + bytes_per_element * (size.frozen - size.replicated)
        if config.algorithm.keeps_reference and not size.trains_only_adapters:
            weights *= 2  # The KL reference is a second model.
        adam_moments = 8 * size.trainable
        held = (weights + adam_moments) / shards + bytes_per_element * size.replicated
        gradients = 4 * size.trainable / shards
        working = bytes_per_element * size.activations_per_token * max(settings.planned_tokens, size.tokens)
        if ranks > 1 or settings.cpu_offload:
            working += 8 * size.largest_block
        frozen_cache = min(settings.frozen_cache_gb * 1e9, bytes_per_element * size.frozen_features / ranks)
        if settings.cpu_offload:
            return RankMemory(device=0, device_update=working, host=held, host_update=gradients + frozen_cache)
        return RankMemory(device=held, device_update=gradients + working, host=0, host_update=frozen_cache)
