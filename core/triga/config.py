"""The settings that every run has. Workloads add theirs by subclassing. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

from omegaconf import MISSING

from triga.algorithms.config import PRESETS, AlgorithmConfig
from triga.schema import Count, Fraction, Natural, NonNegative, OptionalCount, Positive, one_of, within

if TYPE_CHECKING:
    from triga.device import Compute
    from triga.engine import Engine
    from triga.policy import Policy
    from triga.training.protocol import Trainer
    from triga_envs import Env, Spec


@dataclass
class RunConfig:
    dir: str | None = None
    """The run's folder. The same command with the same folder resumes. Unset, a new folder under runs/."""
    steps: Natural = 100
    seed: Annotated[int, within(0, 2**63 - 1)] = 0
    save_every: Natural = 10
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Count = 2
    eval_every: Natural = 10
    """Steps between evaluations, besides those at step 0 and the last step. 0 turns them all off."""


@dataclass
class RolloutConfig:
    groups: Count = 8
    """Groups a step."""
    group_size: Count = 1
    """Episodes a group. They share a task and a start."""
    horizon: OptionalCount = None
    """Environment steps that each slot gives a batch, in place of whole episodes."""
    temperature: Positive = 1.0


@dataclass
class WarmupConfig:
    """Imitation of the environment's expert, once, before step 0."""

    episodes: Natural = 0
    epochs: Count = 1
    minibatch_decisions: OptionalCount = 32
    lr: NonNegative = 1e-4
    """It decays to 0 along a cosine."""


@dataclass
class OptimConfig:
    lr: NonNegative = 1e-6
    value_lr: Annotated[float | None, within(0)] = None
    """The critic's own parameters'. Unset, `lr`."""
    epochs: Count = 1
    """Passes over each batch."""
    minibatch_decisions: OptionalCount = None
    """The most decisions in one update. Unset, the whole batch."""
    warmup_steps: Natural = 0
    decay: Annotated[str, one_of("constant", "linear", "cosine")] = "constant"
    decay_steps: OptionalCount = None
    """The step after which the decay is over. Unset, `run.steps`."""
    final_lr_fraction: Fraction = 0.1
    critic_only_steps: Natural = 0
    """Steps at the start in which the policy is held still."""
    beta1: Annotated[float, within(0, 0.99999)] = 0.9
    beta2: Annotated[float, within(0, 0.99999)] = 0.999
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0


@dataclass
class EvalConfig:
    episodes: OptionalCount = None
    """Unset, the environment decides: see `Spec.eval_episodes`."""
    temperature: NonNegative = 0.0
    record: Natural = 4
    """Episodes of each evaluation to keep as videos or transcripts."""


@dataclass
class LogConfig:
    tensorboard: bool = False
    wandb: bool = False
    project: str = "triga"
    """The wandb project."""


@dataclass
class Component:
    """A section that is chosen by name, as in `engine=hf`."""

    name: str = MISSING

    def conflicts(self, config: Config) -> Iterator[str]:
        """What is wrong with this section, as far as can be told without loading anything."""
        yield from ()


@dataclass
class EnvConfig(Component):
    num_envs: OptionalCount = None
    """Episodes that run at once. Unset, a step's worth."""
    shards: Count = 1
    """Sets of slots that take turns with the engine, so that one simulates while another is served."""

    async def start(self, config: Config, slots: int) -> Env:
        raise NotImplementedError


@dataclass
class PolicyConfig(Component):
    def build(self, config: Config, spec: Spec, compute: Compute) -> Policy:
        raise NotImplementedError


@dataclass
class HFEngineConfig(Component):
    name: str = "hf"
    batch_decisions: Count = 256
    """The most decisions that the policy takes at once."""

    def build(self, policy: Policy, compute: Compute) -> Engine:
        from triga.engine import HFEngine

        return HFEngine(self, policy, compute)


@dataclass
class TorchTrainerConfig(Component):
    name: str = "fsdp"
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"
    """Of the arithmetic, in trainer and engine. `auto` is bfloat16 on a GPU that has it, and float32 elsewhere."""
    microbatch_tokens: Count = 4096
    """The most tokens in one forward pass. It sets the memory used, and does not change the gradient."""
    gradient_checkpointing: bool = False
    max_logprob_gap: Positive = 0.1
    """A larger `logprob_gap` stops the run."""

    def build(self, config: Config, policy: Policy, compute: Compute) -> Trainer:
        from triga.training.torch_trainer import TorchTrainer

        return TorchTrainer(config, policy, compute)


@dataclass
class Config:
    policy: PolicyConfig = MISSING
    env: EnvConfig = MISSING
    algorithm: AlgorithmConfig = MISSING
    engine: HFEngineConfig = MISSING
    trainer: TorchTrainerConfig = MISSING
    run: RunConfig = field(default_factory=RunConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    warmup: WarmupConfig = field(default_factory=WarmupConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)
    smoke: bool = False
    """Shrink sizes and lengths to two quick steps. Keys given together with it keep their values."""

    @property
    def slots(self) -> int:
        return self.env.num_envs or self.rollout.groups * self.rollout.group_size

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
            "eval.record": 1,
            **({"rollout.horizon": 64} if self.rollout.horizon else {}),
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
        if self.env.shards > self.slots:
            yield f"env.shards={self.env.shards} is more than the {self.slots} environments there are to share."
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
        defaults = Config(algorithm=PRESETS[self.algorithm.name], trainer=type(self.trainer)())
        for key, cause in idle:
            section, name = key.split(".")
            value = getattr(getattr(self, section), name)
            if value != getattr(getattr(defaults, section), name):
                yield f"{key}={value} has no effect under {cause}."
