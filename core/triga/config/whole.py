"""A run's whole config, and what its sections must agree on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from triga.algorithms.config import PRESETS, AlgorithmConfig
from triga.config.components import EngineConfig, EnvConfig, EvalProtocol, PolicyConfig, TrainerConfig
from triga.config.sections import (
    ClusterConfig,
    EvalConfig,
    LogConfig,
    OptimConfig,
    PlacementConfig,
    RolloutConfig,
    RunConfig,
    WarmupConfig,
)
from triga_envs.errors import suggest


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
