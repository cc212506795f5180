"""The sections that are chosen by name, and build their part. Workloads add theirs by subclassing."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from omegaconf import MISSING

from triga.schema import Count, NonNegative, OptionalCount, Positive, one_of
from triga_envs.errors import UserError

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager
    from pathlib import Path

    from torch import Tensor

    from triga.config.whole import Config
    from triga.device import Compute
    from triga.engine import Engine
    from triga.policy import Policy
    from triga.training.protocol import Trainer
    from triga_envs import Env, Spec


@dataclass
class Component:
    """A section that is chosen by name, as in `engine=hf`."""

    name: str = MISSING

    def conflicts(self, config: Config) -> Iterator[str]:
        """What is wrong with this section, as far as can be told without loading anything."""
        yield from ()

    def idle(self, config: Config) -> Iterator[tuple[str, str]]:
        """The keys here that have no effect, each with the setting that is the cause."""
        yield from ()

    def paths(self) -> dict[str, str | None]:
        """The keys here that may name a file or a folder, which every node must then see."""
        return {}


@dataclass(frozen=True)
class EvalProtocol:
    """The settings behind somebody's published figures."""

    name: str
    temperature: float = 0.0
    env: Mapping[str, Any] = field(default_factory=dict)
    """For the environment to read."""


@dataclass(frozen=True)
class Allotment:
    """What one environment gets. It is one of its worker's `shards`, which share the `cores` and any `gpu`."""

    slots: int
    shards: int = 1
    cores: int = 1
    gpu: bool = False


@dataclass
class EnvConfig(Component):
    num_envs: OptionalCount = None
    """Episodes that run at once. Unset, a step's worth."""
    shards: Count = 1
    """Sets of slots in each env worker. They take turns with the engine: one simulates while another is served."""

    protocols: ClassVar[tuple[EvalProtocol, ...]] = ()
    rewarded: ClassVar[bool] = True
    """False for one that only replays demonstrations."""

    @property
    def uses_gpu(self) -> bool:
        """Whether the placement presets give it GPUs, where there are any."""
        return False

    def departures(self, protocol: EvalProtocol) -> Iterator[str]:
        """The settings here that make an evaluation differ from the protocol."""
        yield from ()

    def smoke_limits(self) -> dict[str, int]:
        return {}

    def host_bytes(self, slots: int, cores: int) -> int:
        """An estimate of what an env worker needs beyond its own process, for `triga plan`."""
        return 0

    async def start(self, config: Config, allotment: Allotment) -> Env:
        raise NotImplementedError

    def peek(self, config: Config) -> Spec:
        """Start one slot here, only to see what the environment offers."""

        async def look() -> Spec:
            env = await self.start(config, Allotment(1, gpu=self.uses_gpu))
            await env.close()
            return env.spec

        return asyncio.run(look())


@dataclass(frozen=True)
class Footprint:
    """A policy's size, for `triga plan`. Activations are counted in numbers, as parameters are."""

    trainable: int
    frozen: int = 0
    largest_block: int = 0
    """The parameters that a sharded trainer gathers at once."""
    tokens: int = 1
    """In the longest decision."""
    training_token: int = 0
    """What the backward pass keeps for each token."""
    deciding: int = 0
    """What the engine holds for each decision that it is making."""
    trunk: int = 0
    """The frozen parameters that every rank holds whole."""
    batch_bytes: int = 0
    """Of a step's inputs, if they are large."""
    digest: int = 0
    """The trunk's outputs for a step's decisions."""
    experts: int = 0
    """The parameters that lie in a mixture's experts."""
    largest_tensor: int = 0
    """Of those that train."""


@dataclass(frozen=True)
class Share:
    """Estimated bytes of one trainer rank: what it always holds, and what an update adds."""

    device: float
    device_update: float
    host: float
    host_update: float


@dataclass(frozen=True)
class ExportOptions:
    dtype: str = "float32"
    adapter: bool = False


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    api_key: str | None = None


@dataclass
class PolicyConfig(Component):
    def paths(self) -> dict[str, str | None]:
        return {"policy.path": getattr(self, "path", None)}

    def footprint(self, config: Config) -> Footprint | None:
        """Found without loading weights or importing torch. None if it cannot be."""
        return None

    def build(self, config: Config, spec: Spec, compute: Compute) -> Policy:
        """On the CPU. If `compute` names the `meta` device, see `Policy.pretrained`."""
        raise NotImplementedError

    def export(
        self, config: Config, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions
    ) -> dict[str, Any]:
        """Fill `folder`, given a checkpoint's `Policy.tensors`. Returns the keys of this section that load it."""
        raise UserError(f"policy={self.name} cannot be exported.")

    def reopen(self, folder: Path, typed: Collection[str]) -> Path | None:
        """Point this section, as `export` gave it, at the export. `typed` are the keys that the user has set since.

        Returns the folder of a `policy.safetensors` to load once the policy is built, if there is one.
        """
        return folder

    def serve(self, config: Config, address: Address, load: Callable[[], tuple[Spec, Policy, Engine]]) -> None:
        """Answer clients until stopped. `load` builds the policy with its trained weights."""
        raise UserError(f"policy={self.name} cannot be served.")


@dataclass
class EngineConfig(Component):
    batch_decisions: Count = 256
    """The most decisions that the engine works on at once."""
    tensor_parallel: Count = 1
    """GPUs for each engine, all in one node."""

    standalone: ClassVar[bool] = False
    """Whether it loads the model by itself, under a Ray worker of its own. It then has `start` in place of `build`."""

    def require(self) -> None:
        """Raise a `UserError` if something that it needs is not installed."""

    def build(self, policy: Policy, compute: Compute) -> Engine:
        raise UserError(f"engine={self.name} cannot be used here. Set engine=hf.")

    def start(self, config: Config, compute: Compute, *, sleeps: bool) -> AbstractAsyncContextManager[Engine]:
        raise NotImplementedError


@dataclass
class HFEngineConfig(EngineConfig):
    name: str = "hf"

    def conflicts(self, config: Config) -> Iterator[str]:
        if self.tensor_parallel > 1:
            yield "engine=hf holds the whole policy on one device. Set engine.tensor_parallel=1."

    def build(self, policy: Policy, compute: Compute) -> Engine:
        from triga.engine import HFEngine

        return HFEngine(self, policy, compute)


@dataclass
class TrainerConfig(Component):
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"
    """Of the arithmetic, in trainer and engine. `auto` is bfloat16 on a GPU that has it, and float32 elsewhere."""
    microbatch_tokens: Count = 4096
    """The most tokens in one forward pass. It sets the memory used, and does not change the gradient."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass, to keep less."""
    max_logprob_gap: Positive = 0.1
    """A larger `logprob_gap`, on a batch from the current weights, stops the run."""
    bucket_mb: Positive = 256.0
    """The most that weight sync adds to a worker's memory, unless one tensor is over half of it."""

    spreading: ClassVar[tuple[str, ...]] = ()
    """The keys that spread the model over ranks."""

    @property
    def standalone(self) -> bool:
        """Whether even one rank needs a Ray worker of its own, and cannot share its policy with an engine."""
        return False

    def require(self) -> None:
        """Raise a `UserError` if something that it needs is not installed."""

    def misfits(self, ranks: int) -> Iterator[str]:
        """Why it cannot run on this many ranks."""
        yield from ()

    def layout(self, ranks: int) -> str:
        """How the model lies on them, in words."""
        raise NotImplementedError

    def share(self, config: Config, size: Footprint, ranks: int, number: int) -> Share:
        """`number` is the bytes in one, at the precision of the arithmetic."""
        raise NotImplementedError

    def build(self, config: Config, policy: Policy, compute: Compute) -> Trainer:
        raise NotImplementedError


@dataclass
class TorchTrainerConfig(TrainerConfig):
    name: str = "fsdp"
    shard_size: OptionalCount = None
    """Ranks that share one copy of the model. Unset, all. A node's worth is hybrid sharding; 1 is replicas."""
    cpu_offload: bool = False
    """Keep weights, gradients and the optimiser in host memory, and each layer on the GPU only while it runs."""
    frozen_cache_gb: NonNegative = 8.0
    """Host memory in which each rank keeps its frozen layers' outputs, when a step passes over its batch again."""

    spreading = ("shard_size",)

    @property
    def standalone(self) -> bool:
        return self.cpu_offload

    def misfits(self, ranks: int) -> Iterator[str]:
        if self.shard_size and ranks % self.shard_size:
            yield f"trainer.shard_size={self.shard_size} does not divide the trainer's {ranks} ranks."

    def layout(self, ranks: int) -> str:
        shards = self.shard_size or ranks
        return f"{shards} shard{'s' * (shards > 1)} x {ranks // shards} replica{'s' * (ranks > shards)}"

    def share(self, config: Config, size: Footprint, ranks: int, number: int) -> Share:
        shards, sharded = self.shard_size or ranks, 4 * size.trainable + number * (size.frozen - size.trunk)
        copies = 1 + (bool(config.algorithm.kl_coef) and not getattr(config.policy, "lora_rank", 0))
        state = (copies * sharded + 8 * size.trainable) / shards + number * size.trunk  # with Adam's two moments
        gradients = 4 * size.trainable / shards
        working = number * size.training_token * max(self.microbatch_tokens, size.tokens)
        working += 8 * size.largest_block * (ranks > 1 or self.cpu_offload)
        kept = min(self.frozen_cache_gb * 1e9, number * size.digest / ranks)
        if self.cpu_offload:
            return Share(0, working, state, gradients + kept)
        return Share(state, gradients + working, 0, kept)

    def build(self, config: Config, policy: Policy, compute: Compute) -> Trainer:
        from triga.training.torch_trainer import TorchTrainer

        return TorchTrainer(config, policy, compute)
