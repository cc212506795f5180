"""The sections that are plain settings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from omegaconf import MISSING

from triga.schema import Count, Fraction, Natural, NonNegative, OptionalCount, Positive, one_of, within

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
