"""A run's whole config, and the base classes of the sections that are chosen by name. Workloads subclass those."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Annotated, Any, ClassVar

from omegaconf import MISSING

from triga import pretrained
from triga.config.algorithm import PRESETS, AlgorithmConfig, Collecting, Family, OffPolicyConfig, SACConfig
from triga.config.references import References, unresolved
from triga.config.schema import Count, NonNegative, OptionalCount, Positive, one_of, within
from triga.config.sections import (
    ClusterConfig,
    EvalConfig,
    LogConfig,
    OptimConfig,
    PlacementConfig,
    ReplayConfig,
    RolloutConfig,
    RunConfig,
    TeacherConfig,
    WarmupConfig,
)
from triga.truncation import Truncation
from triga_envs.errors import UserError, counted, suggest

DEFAULT_MICROBATCH_TOKENS = 4096
"""If `trainer.microbatch_tokens` is unset, this is a CPU's micro-batch, and the size that a GPU's trial aims for
first."""
_SMOKE_ALGORITHM = {"resample_rounds": 0, "updates_per_decision": 0.25, "updates": 2, "value_updates": 2}
_NOT_A_SETTING = {"omegaconf_ignore": True}
_MOST_EPISODES = 2**22
"""The most episodes in one step, or in one evaluation."""

Slots = Annotated[int | None, within(1, 2**16)]


@dataclass
class Component:
    """A section that is chosen by name, as in `engine=hf`. It is only data, and validates itself."""

    name: str = MISSING

    builder: ClassVar[str]
    """`module:Class` of the `triga.builders.Builder` that makes the part. It is imported only when it is needed."""
    identity: ClassVar[tuple[str, ...]] = ("name",)
    """For an environment or a policy, the keys that say which task or model it is. A resume cannot change them."""
    advice: ClassVar[Mapping[str, str]] = {}
    """For an environment or a policy, what helps with each kind of the report's advice, naming its keys."""

    def validate(self, config: Config) -> Iterator[str]:
        """Yield what is wrong with this section, as far as can be told without loading anything."""
        yield from ()

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        """Yield the keys here that have no effect, each with the setting that is the cause."""
        yield from ()

    def worker_variables(self, role: str) -> dict[str, str]:
        """Return the environment variables that it needs in the workers of a role. The user's own take precedence."""
        return {}

    def paths(self) -> dict[str, str | None]:
        """Return the keys of this section that may name a file or a folder, which every node must then see."""
        return {}


@dataclass(frozen=True)
class EvalProtocol:
    """The settings behind somebody's published figures."""

    name: str
    temperature: float = 0.0
    env: Mapping[str, Any] = field(default_factory=dict)
    """The protocol's settings for the environment, such as its time limit."""


@dataclass
class EnvConfig(Component):
    """The base of the `env` section."""

    num_envs: Slots = None
    """The number of episodes that run at once. With `null`, all of a step's episodes do."""
    shards: OptionalCount = None
    """The number of parts into which each env worker splits its environments, so that one simulates while the engine
    serves another. Unset, it is 2 for simulators that run in processes of their own beside an engine on a GPU, and
    otherwise 1."""

    rewarded: ClassVar[bool] = True
    """Whether it gives rewards. One that only replays demonstrations does not."""
    cuts_off: ClassVar[bool] = False
    """Whether its episodes can run out of tokens, and then report `cut_off`."""
    scales_actions: ClassVar[bool] = False
    """Whether it may have `Spec.action_ranges`."""
    calls_policy: ClassVar[bool] = False
    """Whether its episodes are run by clients, who call the policy when they like. They never wait for the trainer."""
    optional_keys: ClassVar[tuple[str, ...]] = ()
    """Keys of other sections that have no default, and that it can do without."""

    @property
    def uses_gpu(self) -> bool:
        """Whether the placement presets give it GPUs, where there are any."""
        return False

    @property
    def steps_in_processes(self) -> bool:
        """Whether, on a machine with GPUs, it steps in processes of its own, which can work while the engine does."""
        return False

    @property
    def longest_episode(self) -> int | None:
        """The most decisions in a training episode, if these settings limit them."""
        return None

    def protocols(self, policy: PolicyConfig) -> tuple[EvalProtocol, ...]:
        """Return the published ways to evaluate this policy on these tasks. The first is the default."""
        return ()

    def benchmark_differences(self, protocol: EvalProtocol) -> Iterator[str]:
        """Yield the settings here that make an evaluation differ from the protocol."""
        yield from ()

    def smoke_limits(self) -> dict[str, int]:
        return {}


@dataclass
class PolicyConfig(Component):
    """The base of the `policy` section."""

    compile: bool | None = None
    """Whether the policy takes the compiled path: compiled layers, few shapes, and on a GPU, CUDA graphs. Unset, it
    is on for a GPU and off for a CPU."""

    frozen_from_seed: ClassVar[bool] = False
    """Whether it may have frozen weights that are drawn from `run.seed`, which a resume then cannot change."""
    weights_key: ClassVar[str] = "path"
    """The key that names the weights that it starts from."""
    trained_by: ClassVar[tuple[Family, ...]] = ("policy gradient", "imitation", "dagger")
    """The families of algorithms that can train it."""
    reads_frames: ClassVar[bool] = True
    """Whether it can read a camera."""

    @property
    def gives_commands(self) -> bool:
        """Whether its actions are commands in their own units, whatever bounds an environment scales to."""
        return False

    def paths(self) -> dict[str, str | None]:
        return {"policy.path": getattr(self, "path", None)}

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        """The keys that `run.init_from` takes from its source, because the weights depend on them."""
        return ()

    def start_from(self, export: str) -> None:
        """Have the policy built with the weights of this export."""
        setattr(self, self.weights_key, export)

    def continue_rlinf(self, checkpoint: str) -> None:
        """Have the policy built with the weights of one of RLinf's checkpoints, in place of those that it has."""
        raise UserError(f"{checkpoint} is a checkpoint of RLinf's, whose networks policy={self.name} does not share.")

    def as_teacher(self, path: str) -> PolicyConfig:
        """Return the settings of a policy like this one, with the weights at `path`, and nothing added to train."""
        return replace(self, **{self.weights_key: path})  # type: ignore[arg-type]


@dataclass
class EngineConfig(Component):
    """The base of the `engine` section."""

    batch_decisions: Count = 256
    """The most decisions that the engine works on at once."""
    tensor_parallel: Count = 1
    """The number of GPUs that each engine spreads the model over. They must lie in one node."""

    standalone: ClassVar[bool] = False
    """Whether it loads the model by itself, under a Ray worker of its own."""

    def require(self) -> None:
        """Raise a `UserError` if something that it needs is not installed."""


@dataclass
class HFEngineConfig(EngineConfig):
    """The settings of `engine=hf`."""

    name: str = "hf"

    builder = "triga.builders:HFEngineBuilder"

    def validate(self, config: Config) -> Iterator[str]:
        if self.tensor_parallel > 1:
            yield "engine=hf holds the whole policy on one device. Set engine.tensor_parallel=1."


@dataclass
class TrainerConfig(Component):
    """The base of the `trainer` section."""

    precision: Annotated[str, one_of("auto", "float32", "bfloat16", "float16")] = "auto"
    """The precision of the arithmetic, in both trainer and engine. `auto` is bfloat16 on a GPU that has it, and float32
    elsewhere. `float16` uses loss scaling. The trainer's own weights are always float32."""
    microbatch_tokens: OptionalCount = None
    """The most tokens in one forward pass. It sets the memory used, and does not change the gradient. Unset, it is
    the most that fit on a GPU, and 4096 on a CPU."""
    gradient_checkpointing: bool | None = None
    """Whether each layer is computed again in the backward pass, to save memory. Unset, as few layers are recomputed as
    the memory allows."""
    max_logprob_gap: Positive = 0.1
    """The run stops if the mean absolute difference between the sampler's and the trainer's token log-probs exceeds
    this, on a batch from the current weights."""
    bucket_mb: Positive = 256.0
    """The most megabytes that weight sync adds to a worker's memory, unless one tensor is over half of that."""

    parallel_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that spread the model over ranks."""
    can_save_while_offloaded: ClassVar[bool] = False
    """Whether it can write a checkpoint while it sleeps, and so without the engines' help."""

    @property
    def planned_tokens(self) -> int:
        """The micro-batch that memory estimates assume. A GPU with more room than they need gets a larger one."""
        return self.microbatch_tokens or DEFAULT_MICROBATCH_TOKENS

    @property
    def bucket_bytes(self) -> int:
        """The most bytes in one bucket of weight sync.

        That is half of `bucket_mb`, since packing holds a bucket twice.
        """
        return int(self.bucket_mb * 2**19)

    @property
    def may_recompute(self) -> bool:
        return self.gradient_checkpointing is not False

    @property
    def standalone(self) -> bool:
        """Whether even one rank needs a Ray worker of its own, and cannot share its policy with an engine."""
        return False

    def require(self) -> None:
        """Raise a `UserError` if something that it needs is not installed."""

    def validate_ranks(self, ranks: int) -> Iterator[str]:
        """Yield each reason why the trainer cannot run on this many ranks."""
        yield from ()

    def layout(self, ranks: int) -> str:
        """Say in words how the model is spread over this many ranks."""
        raise NotImplementedError


@dataclass
class TorchTrainerConfig(TrainerConfig):
    """The settings of `trainer=fsdp`."""

    name: str = "fsdp"
    shard_size: OptionalCount = None
    """The number of ranks that share one copy of the model. A node's worth gives hybrid sharding, and 1 gives plain
    replicas. Unset, all ranks share one copy."""
    cpu_offload: bool = False
    """Whether weights, gradients and the optimiser stay in host memory, with each layer on the GPU only while it
    runs."""
    frozen_cache_gb: NonNegative = 8.0
    """The gigabytes of host memory in which each rank keeps the frozen layers' outputs that its GPU has no room for,
    when a step passes over its batch again. 0 turns the whole cache off."""

    builder = "triga.builders:TorchTrainerBuilder"
    parallel_keys = ("shard_size",)
    can_save_while_offloaded = True

    @property
    def standalone(self) -> bool:
        return self.cpu_offload

    def validate(self, config: Config) -> Iterator[str]:
        if not config.algorithm.shards_policy and (self.cpu_offload or (self.shard_size or 1) > 1):
            yield (
                f"under algorithm={config.algorithm.name}, each rank holds its small networks whole. Unset "
                "trainer.shard_size and trainer.cpu_offload."
            )

    def validate_ranks(self, ranks: int) -> Iterator[str]:
        if self.shard_size and ranks % self.shard_size:
            yield f"trainer.shard_size={self.shard_size} does not divide the trainer's {ranks} ranks."

    def layout(self, ranks: int) -> str:
        shards = self.shards(ranks)
        return f"{counted(shards, 'shard')} x {counted(ranks // shards, 'replica')}"

    def shards(self, ranks: int) -> int:
        """Return how many of these ranks share one copy of the model."""
        return self.shard_size or ranks


@dataclass
class Config:
    """All the settings of a run."""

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
    """Whether sizes, lengths and placement shrink to two quick steps on one device. Keys that are given together with
    it keep their values."""
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    references: References = field(default_factory=dict, kw_only=True, compare=False, metadata=_NOT_A_SETTING)
    """The settings that come from the environment."""
    given: frozenset[str] = field(default=frozenset(), kw_only=True, compare=False, metadata=_NOT_A_SETTING)
    """The keys that the user typed, or wrote in a recipe of their own."""
    is_stored: bool = field(default=False, kw_only=True, compare=False, metadata=_NOT_A_SETTING)
    """Whether these are the settings of a run that has begun."""
    trains: bool = field(default=True, kw_only=True, compare=False, metadata=_NOT_A_SETTING)
    """Whether the command trains under them, and does not only evaluate."""

    def is_chosen(self, key: str) -> bool:
        """Whether a setting is known to be meant, and is not merely a default or a shipped recipe's."""
        return key in self.given or self.is_stored

    def as_written(self) -> dict[str, Any]:
        """Return the settings to store or to show, with each `${oc.env:...}` unresolved."""
        return unresolved(self.as_resolved(), self.references)

    def as_resolved(self) -> dict[str, Any]:
        others = {each.name for each in fields(self) if each.metadata == _NOT_A_SETTING}
        return {name: section for name, section in asdict(self).items() if name not in others}

    @property
    def collecting(self) -> Collecting:
        collecting = self.algorithm.collecting(has_teacher=bool(self.teacher.path))
        return collecting if self.env.rewarded else Collecting(expert_acts=True)

    @property
    def reward_model(self) -> PolicyConfig | None:
        """The model that scores episodes, in a workload that may have one. It takes the teacher's role."""
        return None

    @property
    def has_teacher_role(self) -> bool:
        return bool(self.teacher.path or self.reward_model)

    @property
    def streams(self) -> bool:
        """Whether collectors take their groups from a queue, and not a batch at a time."""
        return self.env.calls_policy or (self.run.max_lag > 0 and not self.rollout.horizon)

    @property
    def slots(self) -> int:
        return self.env.num_envs or self.rollout.groups * self.rollout.group_size

    @property
    def updates_per_epoch(self) -> int | None:
        """How many mini-batches a step's batch is cut into, if `optim.fixed_updates` settles that."""
        if not self.optim.fixed_updates:
            return None
        size, longest, rollout = self.optim.minibatch_decisions, self.env.longest_episode, self.rollout
        if not (size and longest) or rollout.horizon or self.algorithm.replays:
            return None
        return math.ceil(rollout.groups * rollout.group_size * longest / size)

    @property
    def protocol(self) -> EvalProtocol | None:
        offered = self.env.protocols(self.policy)
        return next((each for each in offered if self.eval.protocol in (None, each.name)), None)

    @property
    def env_settings(self) -> dict[str, Any]:
        """The evaluation protocol's settings for the environment. A key that is set under `env` overrides them."""
        offered = self.protocol.env if self.protocol else {}
        return {**offered, **{key: own for key in offered if (own := getattr(self.env, key, None)) is not None}}

    @property
    def eval_temperature(self) -> float:
        usual = self.protocol.temperature if self.protocol else 0.0
        return usual if self.eval.temperature is None else self.eval.temperature

    @property
    def eval_truncation(self) -> Truncation | None:
        """How evaluations narrow their sampling, in a workload that has settings for that."""
        return None

    def paths(self) -> dict[str, str | None]:
        """Return the keys that may name a file or a folder, which every node must then see."""
        own = {"replay.demonstrations": self.replay.demonstrations, "teacher.path": self.teacher.path}
        return self.policy.paths() | self.env.paths() | self.algorithm.paths() | own

    def worker_variables(self, role: str) -> dict[str, str]:
        """Return the environment variables that the back ends need in the workers of a role."""
        return self.engine.worker_variables(role) | self.trainer.worker_variables(role)

    def identity_keys(self) -> set[str]:
        """Return the keys that say which task, model and algorithm a run has."""
        keys = {"algorithm.name", "algorithm.id", "run.init_from", *(f"env.{key}" for key in self.env.identity)}
        keys |= {f"policy.{key}" for key in self.policy.identity}
        return keys | {"run.seed"} if self.policy.frozen_from_seed else keys

    def check_changes(self, keys: Collection[str]) -> None:
        """Raise if a resume may not change these keys, although none of them makes it another run."""

    def task_keys(self) -> set[str]:
        """Return the keys that say where the tasks for training and evaluation come from."""
        return {"env.id"}

    def smoke_limits(self) -> dict[str, int]:
        """Return the most that `smoke=true` leaves of each size."""
        return {
            "run.steps": 2,
            "rollout.groups": 2,
            "rollout.group_size": 4,
            "env.num_envs": 2,
            **({"env.shards": 2} if self.env.shards else {}),
            "warmup.episodes": 4,
            "warmup.epochs": 2,
            "optim.epochs": 2,
            "optim.critic_only_steps": 1,
            **{f"algorithm.{key}": most for key, most in _SMOKE_ALGORITHM.items() if hasattr(self.algorithm, key)},
            "replay.start_decisions": 0,
            "eval.episodes": 4,
            "eval.samples": 2,
            "eval.record": 1,
            **({"rollout.record": 1} if self.rollout.record else {}),
            "engine.tensor_parallel": 1,
            **({"rollout.horizon": 64} if self.rollout.horizon else {}),
            **self.env.smoke_limits(),
        }

    def validate(self) -> Iterator[str]:
        """Yield a message for each combination of settings that cannot go together."""
        algorithm, rollout = self.algorithm, self.rollout
        yield from algorithm.validate()
        if algorithm.family not in self.policy.trained_by:
            fitting = ", ".join(name for name, preset in PRESETS.items() if preset.family in self.policy.trained_by)
            yield f"algorithm={algorithm.name} cannot train policy={self.policy.name}. Those that can are: {fitting}."
        if self.collecting.compares_groups and rollout.group_size < 2:
            yield (
                f"algorithm={algorithm.name} compares the episodes of a group, but rollout.group_size=1. "
                "Set it to 2 or more; 8 is usual."
            )
        if rollout.horizon and not (algorithm.critic or isinstance(algorithm, OffPolicyConfig)):
            yield (
                f"algorithm={algorithm.name} needs whole episodes, but rollout.horizon={rollout.horizon} cuts them. "
                "Set rollout.horizon=null."
            )
        if self.run.epochs and rollout.horizon:
            yield "run.epochs counts whole episodes, but rollout.horizon cuts them. Set run.steps instead."
        if not self.env.rewarded and algorithm.family not in ("imitation", "recap"):
            yield f"env={self.env.name} gives no reward for algorithm={algorithm.name} to raise. Set algorithm=sft."
        if (self.env.shards or 1) > self.slots:
            yield f"env.shards={self.env.shards} is more than the {self.slots} environments there are to share."
        if rollout.groups * rollout.group_size > _MOST_EPISODES:
            yield f"rollout.groups times rollout.group_size must be at most {_MOST_EPISODES:,}."
        if self.env.calls_policy and (rollout.horizon or self.placement.take_turns or self.placement.name == "auto"):
            yield (
                f"env={self.env.name} answers its clients at all times, and keeps whole episodes. Unset "
                "rollout.horizon, placement.take_turns and placement=auto."
            )
        yield from self._validate_replay_and_teacher()
        yield from self.validate_evaluation()
        for component in (self.policy, self.env, self.engine, self.trainer):
            yield from component.validate(self)

    def _validate_replay_and_teacher(self) -> Iterator[str]:
        algorithm, demonstrations, teacher = self.algorithm, self.replay.demonstrations, self.teacher.path
        if algorithm.name == "rlpd" and not (demonstrations or self.env.calls_policy):
            yield "algorithm=rlpd needs replay.demonstrations: a data set such as `triga record` writes."
        if demonstrations and algorithm.family not in ("sac", "recap"):
            yield f"replay.demonstrations are for algorithm=rlpd, sac or recap, and not for algorithm={algorithm.name}."
        elif demonstrations and not self.env.rewarded:
            yield f"env={self.env.name} reads env.id. Unset replay.demonstrations."
        elif demonstrations:
            yield from pretrained.validate_path("replay.demonstrations", demonstrations, "data set")
        if self.reward_model and algorithm.family != "policy gradient":
            yield f"algorithm={algorithm.name} learns from no reward, so it takes no reward model."
        if self.collecting.asks_teacher and not teacher:
            yield f"algorithm={algorithm.name} needs a teacher. Set teacher.path."
        elif teacher and not self.collecting.asks_teacher:
            yield f"teacher.path is for algorithm=distill or dagger, and not for algorithm={algorithm.name}."
        elif teacher:
            yield from pretrained.validate_path("teacher.path", teacher)
        if algorithm.family == "dsrl" and self.warmup.episodes:
            yield "algorithm=dsrl leaves the policy's weights as they are, so it has no warm-up. Set warmup.episodes=0."

    def validate_evaluation(self) -> Iterator[str]:
        if (self.eval.episodes or 1) * self.eval.samples > _MOST_EPISODES:
            yield f"eval.episodes times eval.samples must be at most {_MOST_EPISODES:,}."
        if self.eval.samples > 1 and not self.eval_temperature:
            yield f"eval.samples={self.eval.samples} needs attempts that differ. Set eval.temperature; 0.6 is usual."
        if self.eval.protocol and not self.protocol:
            offered = (each.name for each in self.env.protocols(self.policy))
            hint = suggest(self.eval.protocol, offered) or "It has none."
            yield f"eval.protocol={self.eval.protocol} is not a protocol of env={self.env.name}. {hint}"

    def unused_keys(self) -> Iterator[str]:
        """Yield a message for each key that differs from its default, and yet has no effect."""
        algorithm = f"algorithm={self.algorithm.name}"
        idle = [(f"algorithm.{key}", f"{algorithm} as it is set") for key in self.algorithm.unused_keys()]
        if not self.algorithm.critic:
            idle += [("optim.critic_only_steps", algorithm)]
        if not self.algorithm.critic and not isinstance(self.algorithm, SACConfig):
            idle += [("optim.value_lr", algorithm)]
        if self.algorithm.replays:
            idle += [("optim.epochs", algorithm), ("trainer.max_logprob_gap", algorithm)]
        else:
            idle += [("replay.limit_gb", algorithm), ("replay.start_decisions", algorithm)]
        if not self.replay.demonstrations:
            idle += [("replay.demonstration_share", "replay.demonstrations=null")]
        elif self.algorithm.family == "recap":
            idle += [("replay.demonstration_share", algorithm)]
        if not self.teacher.path:
            idle += [("teacher.policy", "teacher.path=null")]
        if not self.has_teacher_role:
            idle += [("placement.teacher", "teacher.path=null")]
        if not self.collecting.teacher_scores:
            idle += [("teacher.microbatch_tokens", algorithm)]
        if self.algorithm.imitates:
            idle += [("rollout.temperature", algorithm), ("trainer.max_logprob_gap", algorithm)]
        if self.rollout.horizon and self.env.num_envs and not self.smoke:
            idle += [("rollout.groups", "rollout.horizon")]
        if not self.env.cuts_off:
            idle += [("algorithm.mask_cut_off", f"env={self.env.name}")]
        if self.env.calls_policy:
            idle += [("run.max_lag", f"env={self.env.name}")]
        if not self.updates_per_epoch:
            idle += [("optim.fixed_updates", "settings that give no mini-batch size or no longest episode")]
        if self.optim.decay == "constant":
            idle += [(f"optim.{key}", "optim.decay=constant") for key in ("decay_steps", "final_lr_fraction")]
        if not self.warmup.episodes and not self.smoke:
            idle += [(f"warmup.{key}", "warmup.episodes=0") for key in ("epochs", "minibatch_decisions", "lr")]
        if not self.run.eval_every:
            idle += [("run.keep_best", "run.eval_every=0")]
        if not self.log.wandb:
            idle += [("log.project", "log.wandb=false")]
        idle += self.policy.unused_keys(self)
        preset, trainer = PRESETS[self.algorithm.name], type(self.trainer)()
        defaults = Config(type(self.policy)(), algorithm=preset, trainer=trainer, placement=PlacementConfig())
        for key, cause in idle:
            section, name = key.split(".")
            value = getattr(getattr(self, section), name, None)
            if value != getattr(getattr(defaults, section), name, None):
                yield f"{key}={value} has no effect under {cause}."
