"""The settings that every run has. Workloads add theirs by subclassing. Nothing here imports torch."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from omegaconf import MISSING

from triga.algorithms.config import PRESETS, AlgorithmConfig
from triga.schema import Count, Fraction, Natural, NonNegative, OptionalCount, Positive, one_of, within
from triga_envs.errors import UserError, suggest

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager
    from pathlib import Path

    from torch import Tensor

    from triga.device import Compute
    from triga.engine import Engine
    from triga.policy import Policy
    from triga.training.protocol import Trainer
    from triga_envs import Env, Spec

ROLES = ("trainer", "engine", "env")


@dataclass
class RunConfig:
    dir: str | None = None
    """The run's folder. The same command with the same folder resumes. Unset, a new folder under runs/."""
    steps: Natural = 100
    """Each collects a batch, and trains on it. It can be raised on resume."""
    epochs: OptionalCount = None
    """Passes over the training tasks, in place of `steps`. Each drops the tasks that would not fill its last step."""
    seed: Annotated[int, within(0, 2**63 - 1)] = 0
    """Of every draw: tasks, starts, actions, shuffles and new weights."""
    save_every: Natural = 10
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Count = 2
    """The newest are kept."""
    eval_every: Natural = 10
    """Steps between evaluations, besides those at step 0 and the last step. 0 turns them all off."""
    max_lag: Natural = 0
    """Weight versions by which collection may trail training. At 0 they take turns; from 1 they overlap."""
    max_restarts: Natural = 3
    """Times that the run goes back to its last checkpoint, after a worker dies, hangs or runs out of memory."""
    silence_s: Positive = 30.0
    """A worker that does not answer for this long has hung."""
    timeout_s: Positive = 3600.0
    """So has one that is this long inside one call, such as a start, an update or a simulator's step."""


@dataclass
class PlacementConfig:
    """A preset, and any roles that differ from it: `0-3` is GPUs, numbered across nodes; `0-3:8` is eight workers on
    them; `cpu:2` is two CPU workers."""

    name: str = MISSING
    trainer: str | None = None
    """As in `0-3` or `cpu:2`. Unset, the preset's."""
    engine: str | None = None
    """As in `0-3`, `0-3:8` or `cpu:2`. Unset, the preset's."""
    env: str | None = None
    """As for the engine."""
    take_turns: bool = False
    """Have trainer and engine sleep in turn even where they share no GPU."""


PLACEMENTS = ("single", "collocated", "disaggregated", "hybrid")


@dataclass
class ClusterConfig:
    nodes: Annotated[int | None, within(1, 2**13)] = None
    """Unset, all that are there."""
    gpus_per_node: Annotated[int | None, within(0, 2**7)] = None
    """Unset, all that are there."""
    wait_s: Positive = 600.0
    """How long nodes may take to join or to scale up."""


@dataclass
class RolloutConfig:
    groups: Count = 8
    """Groups a step."""
    group_size: Count = 1
    """Episodes a group. They share a task and a start."""
    horizon: OptionalCount = None
    """Environment steps that each slot gives a batch, in place of whole episodes."""
    temperature: Positive = 1.0
    """Of sampling, in training."""
    shuffle: bool = True
    """Take the training tasks in a new order on each pass, and not as they are listed."""


@dataclass
class WarmupConfig:
    """Imitation of the environment's expert, once, before step 0."""

    episodes: Natural = 0
    """Demonstrations to collect. 0 is no warm-up."""
    epochs: Count = 1
    """Passes over them."""
    minibatch_decisions: OptionalCount = 32
    """The most decisions in one update."""
    lr: NonNegative = 1e-4
    """It decays to 0 along a cosine."""


@dataclass
class OptimConfig:
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    value_lr: Annotated[float | None, within(0)] = None
    """The critic's own parameters'. Unset, `lr`."""
    epochs: Count = 1
    """Passes over each batch."""
    minibatch_decisions: OptionalCount = None
    """The most decisions in one update. Unset, the whole batch."""
    warmup_steps: Natural = 0
    """Steps over which the learning rate rises."""
    decay: Annotated[str, one_of("constant", "linear", "cosine")] = "constant"
    """`constant`, `linear` or `cosine`, after the rise."""
    decay_steps: OptionalCount = None
    """The step after which the decay is over. Unset, `run.steps`."""
    final_lr_fraction: Fraction = 0.1
    """Where the decay ends."""
    critic_only_steps: Natural = 0
    """Steps at the start in which the policy is held still."""
    beta1: Annotated[float, within(0, 0.99999)] = 0.9
    """AdamW's."""
    beta2: Annotated[float, within(0, 0.99999)] = 0.999
    """AdamW's."""
    eps: Positive = 1e-8
    """AdamW's."""
    weight_decay: NonNegative = 0.0
    """AdamW's, on every trainable tensor."""
    max_grad_norm: Positive = 1.0
    """A longer gradient is scaled down to this."""


@dataclass
class EvalConfig:
    episodes: OptionalCount = None
    """Unset, the environment decides: see `Spec.eval_episodes`."""
    samples: Count = 1
    """Attempts at each of those episodes, for avg@k and pass@k."""
    protocol: str | None = None
    """A named way of measuring, for an environment that has several. Unset, its first."""
    temperature: Annotated[float | None, within(0)] = None
    """Unset, the protocol's; or else 0, which takes the most likely action."""
    record: Natural = 4
    """Episodes of each evaluation to keep as videos or transcripts."""


@dataclass
class LogConfig:
    tensorboard: bool = False
    """Copy the metrics to TensorBoard."""
    wandb: bool = False
    """Copy the metrics to Weights & Biases."""
    project: str = "triga"
    """The wandb project."""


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


@dataclass
class Config:
    policy: PolicyConfig = MISSING
    env: EnvConfig = MISSING
    algorithm: AlgorithmConfig = MISSING
    engine: EngineConfig = MISSING
    trainer: TrainerConfig = MISSING
    placement: PlacementConfig = MISSING
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    run: RunConfig = field(default_factory=RunConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    warmup: WarmupConfig = field(default_factory=WarmupConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)
    smoke: bool = False
    """Shrink sizes, lengths and placement to two quick steps here. Keys given together with it keep their values."""

    @property
    def slots(self) -> int:
        return self.env.num_envs or self.rollout.groups * self.rollout.group_size

    @property
    def protocol(self) -> EvalProtocol | None:
        return next((offered for offered in self.env.protocols if self.eval.protocol in (None, offered.name)), None)

    @property
    def env_settings(self) -> dict[str, Any]:
        """The protocol's, but for those that a key under `env` sets."""
        offered = self.protocol.env if self.protocol else {}
        return {**offered, **{key: own for key in offered if (own := getattr(self.env, key, None)) is not None}}

    @property
    def eval_temperature(self) -> float:
        usual = self.protocol.temperature if self.protocol else 0.0
        return usual if self.eval.temperature is None else self.eval.temperature

    def paths(self) -> dict[str, str | None]:
        """The keys that may name a file or a folder, which every node must then see."""
        own = {"algorithm.loss": self.algorithm.loss.rpartition(":")[0]} if self.algorithm.loss else {}
        return self.policy.paths() | self.env.paths() | own

    def smoke_limits(self) -> dict[str, int]:
        """The most that `smoke=true` leaves of each size."""
        return {
            "run.steps": 2,
            "rollout.groups": 2,
            "rollout.group_size": 4,
            "env.num_envs": 2,
            "env.shards": 2,
            "warmup.episodes": 4,
            "warmup.epochs": 2,
            "optim.epochs": 2,
            "optim.critic_only_steps": 1,
            "algorithm.resample_rounds": 0,
            "eval.episodes": 4,
            "eval.samples": 2,
            "eval.record": 1,
            "engine.tensor_parallel": 1,
            **({"rollout.horizon": 64} if self.rollout.horizon else {}),
            **self.env.smoke_limits(),
        }

    def conflicts(self) -> Iterator[str]:
        """Settings that are each allowed, but cannot go together."""
        algorithm, rollout = self.algorithm, self.rollout
        yield from algorithm.conflicts()
        if algorithm.grouped and rollout.group_size < 2:
            yield (
                f"algorithm={algorithm.name} compares the episodes of a group, but rollout.group_size=1. "
                "Set it to 2 or more; 8 is usual."
            )
        if rollout.horizon and not algorithm.critic:
            yield (
                f"algorithm={algorithm.name} needs whole episodes, but rollout.horizon={rollout.horizon} cuts them. "
                "Set rollout.horizon=null."
            )
        if self.run.epochs and rollout.horizon:
            yield "run.epochs counts whole episodes, but rollout.horizon cuts them. Set run.steps instead."
        if self.eval.samples > 1 and not self.eval_temperature:
            yield f"eval.samples={self.eval.samples} needs attempts that differ. Set eval.temperature; 0.6 is usual."
        if not self.env.rewarded and not algorithm.imitates:
            yield f"env={self.env.name} gives no reward for algorithm={algorithm.name} to raise. Set algorithm=sft."
        if self.env.shards > self.slots:
            yield f"env.shards={self.env.shards} is more than the {self.slots} environments there are to share."
        if self.eval.protocol and not self.protocol:
            hint = suggest(self.eval.protocol, (offered.name for offered in self.env.protocols)) or "It has none."
            yield f"eval.protocol={self.eval.protocol} is not a protocol of env={self.env.name}. {hint}"
        for component in (self.policy, self.env, self.engine, self.trainer):
            yield from component.conflicts(self)

    def idle(self) -> Iterator[str]:
        """A message for each key that differs from its default, and yet has no effect."""
        algorithm = f"algorithm={self.algorithm.name}"
        idle = [(f"algorithm.{key}", f"{algorithm} as it is set") for key in self.algorithm.idle()]
        if not self.algorithm.critic:
            idle += [("optim.value_lr", algorithm), ("optim.critic_only_steps", algorithm)]
        if self.algorithm.imitates:
            idle += [("rollout.temperature", algorithm), ("trainer.max_logprob_gap", algorithm)]
        if self.rollout.horizon and self.env.num_envs and not self.smoke:
            idle += [("rollout.groups", "rollout.horizon")]
        if self.optim.decay == "constant":
            idle += [(f"optim.{key}", "optim.decay=constant") for key in ("decay_steps", "final_lr_fraction")]
        if not self.warmup.episodes and not self.smoke:
            idle += [(f"warmup.{key}", "warmup.episodes=0") for key in ("epochs", "minibatch_decisions", "lr")]
        if not self.log.wandb:
            idle += [("log.project", "log.wandb=false")]
        idle += self.policy.idle(self)
        defaults = Config(type(self.policy)(), algorithm=PRESETS[self.algorithm.name], trainer=type(self.trainer)())
        for key, cause in idle:
            section, name = key.split(".")
            value = getattr(getattr(self, section), name)
            if value != getattr(getattr(defaults, section), name):
                yield f"{key}={value} has no effect under {cause}."
