"""The sections that are plain settings."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any

from omegaconf import MISSING

from triga.config.schema import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    OptionalCount,
    Positive,
    above,
    one_of,
    some_of,
    within,
)
from triga_envs.errors import refuse_unless_allowed

ROLES = ("trainer", "engine", "env")
ALL_ROLES = (*ROLES, "teacher")
"""Every run has the `ROLES`. Only one with `teacher.path`, or with a reward model, has a teacher."""

ALLOWANCES = (
    *("names", "units", "turned_frames", "squash", "unsteered", "unused_weights"),
    *("instructions", "other_task", "stateful_wrappers", "edited_files", "cached_data"),
    *("doubtful_data", "partial_eval", "train_on_eval", "too_large"),
)


@dataclass
class RunConfig:
    """The `run` section: a run's folder, length, seed, checkpoints and limits."""

    dir: str | None = None
    """The run's folder. Repeating a command with the same folder resumes the run. Unset, a new folder is made under
    runs/."""
    steps: Natural = 100
    """The number of training steps. Each step collects a batch and trains on it. It can be raised on resume."""
    epochs: OptionalCount = None
    """The number of passes over the training tasks, in place of `run.steps`. Each pass drops the tasks that would not
    fill its last step."""
    seed: Annotated[int, within(0, 2**63 - 1)] = 0
    """The seed of every random draw: tasks, starts, actions, shuffles and new weights."""
    init_from: str | None = None
    """A run, one of its checkpoints such as `RUN/checkpoints/step_20` or `RUN/checkpoints/best`, or an export, whose
    weights and statistics this run starts from. A run stands for its newest checkpoint. One of RLinf's `global_step_N`
    folders replaces the weights of `policy.path`, and has to stay where it is."""
    save_every: Natural = 10
    """The number of steps between checkpoints. The last step is always saved, and at 0 it is the only one."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints are kept. Older ones are removed."""
    keep_best: bool = False
    """Whether the step with the best evaluation is also saved and kept. `--step best` names it."""
    eval_every: Natural = 10
    """The number of steps between evaluations, besides those at step 0 and at the last step. 0 turns them all off."""
    eval_at_start: bool = True
    """Whether step 0 is evaluated, unless it is also the last."""
    max_lag: Natural = 0
    """How many weight versions older than the trainer's a token may be. At 0 a run is reproducible, unless a
    client calls the policy. From 1, no step waits for a slow episode until it is due, and collection
    overlaps training where the two share no GPU."""
    max_restarts: Natural = 3
    """How many times in a row the run may start again from its last checkpoint, after a worker dies, hangs or runs out
    of memory. The count starts afresh once the run has saved a later step."""
    max_bad_steps: Natural = 3
    """How many steps in a row bad values may spoil, before the run stops. A step is spoiled if it loses over half of
    its episodes or updates. At 0 the run never stops for that."""
    outlier_ratio: Annotated[float | None, above(1)] = 10_000.0
    """An episode is left out if a number in its `state` is this many times further from the batch's median than is
    usual for that feature, where usual counts as at least 1. Unset, no finite observation is left out."""
    stop_grace_s: NonNegative = 10.0
    """The seconds that the step in hand gets to finish after Ctrl-C or SIGTERM. After that, the step before it is
    saved."""
    silence_s: Positive = 30.0
    """The seconds that a worker may go without answering its heartbeat, before it counts as hung."""
    timeout_s: Positive = 3600.0
    """The seconds that a worker may spend in one call, such as a start, an update or a reward, before it counts as
    hung."""
    allow: Annotated[list[str], some_of(*ALLOWANCES)] = field(default_factory=list)
    """What to go on with, although it usually gives a wrong result. Each refusal says which word allows it."""

    def refuse_unless(self, allowance: str, reason: str) -> None:
        """Raise a `UserError` with this reason, unless `run.allow` says that it is meant."""
        refuse_unless_allowed(allowance, self.allow, reason)


@dataclass
class PlacementConfig:
    """A preset that places the three roles, and any roles that are placed otherwise."""

    name: str = MISSING
    trainer: str | None = None
    """Where the trainer's ranks run: GPUs such as `0-3`, numbered across nodes, or CPU workers such as `cpu:2`. Unset,
    the preset decides."""
    engine: str | None = None
    """Where the engines run: GPUs such as `0-3`, eight workers on them as `0-3:8`, or CPU workers such as `cpu:2`.
    Unset, the preset decides."""
    env: str | None = None
    """Where the env workers run: GPUs such as `0-3`, eight workers on them as `0-3:8`, or CPU workers such as `cpu:2`.
    Unset, the preset decides."""
    take_turns: bool = False
    """Whether the trainer and the engines offload to host memory during each other's phase, even where they share no
    GPU."""
    teacher: str | None = None
    """Where the copies of `teacher.path` or of a reward model run: GPUs such as `0-3`, or CPU workers such as `cpu:2`.
    Unset, there is one beside each engine."""


PLACEMENTS = ("single", "collocated", "disaggregated", "hybrid", "auto")


@dataclass
class ClusterConfig:
    """The `cluster` section: the nodes and GPUs to use."""

    nodes: Annotated[int | None, within(1, 2**13)] = None
    """The number of nodes to use. Unset, all of the cluster's are used."""
    gpus_per_node: Annotated[int | None, within(0, 2**7)] = None
    """The number of GPUs to use in each node. Unset, all are used."""
    gpu_gb: Annotated[float | None, within(1)] = None
    """The memory of one GPU, which `triga plan` and `placement=auto` go by. Unset, this machine's GPUs tell."""
    host_gb: Annotated[float | None, within(1)] = None
    """The host memory of one node, which `triga plan` goes by. Unset, this machine tells, if it is the only node."""
    wait_s: Positive = 600.0
    """The seconds that nodes may take to join the job, or that a cluster may take to scale up."""


@dataclass
class RolloutConfig:
    """The `rollout` section: what each step collects."""

    groups: Count = 8
    """The number of groups of episodes that each step collects."""
    group_size: Count = 1
    """The number of episodes in a group. They share a task and a starting state."""
    horizon: OptionalCount = None
    """The environment steps that each environment gives to a batch, which cuts episodes short. Unset, a step collects
    whole episodes."""
    temperature: Positive = 1.0
    """The sampling temperature in training. For continuous actions it scales the exploration noise."""
    shuffle: bool = True
    """Whether the training tasks come in a new order on each pass, and not as they are listed."""
    record: Annotated[int | None, within(0)] = None
    """How many training episodes are kept as videos or transcripts, at the first step, the last, and every
    `run.eval_every`. Unset, it is `eval.record`, or none if nothing is evaluated."""


@dataclass
class WarmupConfig:
    """Imitation of the environment's expert, once, before step 0."""

    episodes: Natural = 0
    """The number of demonstrations that the environment's expert gives for the policy to imitate before RL. 0 is no
    warm-up."""
    epochs: Count = 1
    """The number of passes over the warm-up's demonstrations."""
    minibatch_decisions: OptionalCount = 32
    """The most decisions in one update of the warm-up. Unset, each update takes them all."""
    lr: NonNegative = 1e-4
    """The warm-up's learning rate, which decays to 0 along a cosine."""


@dataclass
class ReplayConfig:
    """The replay buffer of SAC, RLPD, DSRL, DAgger and RECAP."""

    limit_gb: Positive = 4.0
    """The gigabytes of host memory that the replay buffer may fill, in each rank of the trainer. After that, new
    decisions replace the oldest."""
    start_decisions: Natural = 0
    """The number of decisions that are collected before the first update."""
    demonstrations: str | None = None
    """A data set with rewards, such as `triga record` writes, from which part of each mini-batch comes. It is a folder
    or a hub name."""
    demonstration_share: Fraction = 0.5
    """The share of each mini-batch that comes from `replay.demonstrations`."""


@dataclass
class TeacherConfig:
    """A second policy, which never trains. It labels observations for DAgger, or scores tokens for distillation."""

    path: str | None = None
    """The teacher: an export, or a folder or a hub name such as `policy.path` takes."""
    policy: dict[str, Any] = field(default_factory=dict)
    """Settings of the teacher's policy, as in `teacher.policy.trust_remote_code=true`. The others are the export's, or
    else the run's own."""
    microbatch_tokens: Count = 8192
    """The most tokens that the teacher scores in one forward pass, unless one decision has more."""


@dataclass
class OptimConfig:
    """The `optim` section: AdamW, its schedule, and how a batch is cut into updates."""

    lr: NonNegative = 1e-6
    """AdamW's learning rate for the policy."""
    value_lr: Annotated[float | None, within(0)] = None
    """The learning rate for the critic's own parameters, and for SAC's alpha. Unset, it is `optim.lr`."""
    epochs: Count = 1
    """The number of passes over each step's batch."""
    minibatch_decisions: OptionalCount = None
    """The most decisions in one optimiser update. Unset, each update takes the whole batch, or 256 from a replay
    buffer."""
    fixed_updates: bool = False
    """Whether a step makes as many updates as it would if every episode ran to its time limit, as in RLinf. Otherwise
    it makes fewer as episodes get shorter. It needs whole episodes, and `env.train_max_steps` or `env.max_steps`."""
    warmup_steps: Natural = 0
    """The number of steps over which the learning rate rises to its full value."""
    warmup_fraction: Fraction = 0.0
    """The share of the run's steps over which the learning rate rises, if `optim.warmup_steps` is 0."""
    decay: Annotated[str, one_of("constant", "linear", "cosine")] = "constant"
    """How the learning rate falls after it has risen."""
    decay_steps: OptionalCount = None
    """The step at which the learning rate has finished decaying. Unset, it is the `run.steps` that the run began
    with."""
    final_lr_fraction: Fraction = 0.1
    """The share of the learning rate that is left when its decay ends."""
    critic_only_steps: Natural = 0
    """The number of steps at the start in which only the critic trains."""
    beta1: Annotated[float, within(0, 0.99999)] = 0.9
    """AdamW's decay rate for its average of the gradients."""
    beta2: Annotated[float, within(0, 0.99999)] = 0.999
    """AdamW's decay rate for its average of the squared gradients."""
    eps: Positive = 1e-8
    """The number that AdamW adds to its denominator."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, which applies to every trainable tensor."""
    max_grad_norm: Positive = 1.0
    """A gradient with a larger norm is scaled down to this norm."""


@dataclass
class EvalConfig:
    """The `eval` section: what an evaluation runs and records."""

    episodes: OptionalCount = None
    """The number of held-out episodes in an evaluation. Unset, it is the protocol's number, or all of the held-out
    problems."""
    samples: Count = 1
    """The number of attempts at each held-out episode, for avg@k, and pass@k for every k up to it."""
    protocol: str | None = None
    """The name of a published way to evaluate, for a simulator that has several. Unset, the simulator's first is
    used."""
    temperature: Annotated[float | None, within(0)] = None
    """The sampling temperature in evaluations, where 0 takes the most likely action. Unset, it is the protocol's, or
    else 0."""
    record: Natural = 4
    """How many episodes of each evaluation are kept as videos or transcripts."""
    record_all: bool = False
    """Whether every episode of each evaluation is kept, in place of only `eval.record` of them."""
    sets: dict[str, Any] = field(default_factory=dict)
    """Further evaluations by name, each with its own `env.*`, `data.*` or `eval.*` keys, as in
    `eval.sets.NAME.env.id=...`. `eval.sets.NAME.env=metaworld` gives one another simulator."""


@dataclass
class LogConfig:
    """The `log` section: the trackers that get the metrics."""

    tensorboard: bool = False
    """Whether the metrics are also written for TensorBoard."""
    wandb: bool = False
    """Whether the metrics are also sent to Weights & Biases."""
    project: str = "triga"
    """The name of the Weights & Biases project."""
