"""What each role's work costs, and how long a step therefore takes under a plan."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triga.cluster.placement import EnvShard, Plan, WorkerPlacement
from triga.config import Config

_LEAST_SPREAD = 1.5
"""The largest call must have this many times the rows of the smallest, or a fitted slope would be mostly noise."""


class CallCost(NamedTuple):
    """The time of a call, as a straight line in the rows that its device has to work on."""

    fixed_s: float
    row_s: float

    def seconds(self, rows: float) -> float:
        return self.fixed_s + self.row_s * rows

    @classmethod
    def fit(cls, rows: Sequence[float], seconds: Sequence[float]) -> "CallCost":
        """Fit the line through the calls' mean. If they were all of a size, all the time is put down to the rows."""
        mean_rows, mean_s = statistics.fmean(rows), statistics.fmean(seconds)
        row_s = mean_s / mean_rows
        if max(rows) >= _LEAST_SPREAD * min(rows):
            row_s = min(max(0.0, statistics.linear_regression(rows, seconds).slope), row_s)
        return cls(mean_s - row_s * mean_rows, row_s)


@dataclass(frozen=True)
class Costs:
    """What each role's calls cost, and how much work a step has.

    A row is a decision.
    """

    env: CallCost
    engine: CallCost
    trainer: CallCost
    """A step's updates, by the decisions of one rank."""
    collected: float
    """The decisions that a step collects."""
    trained: float
    """The decisions that it trains on."""
    occupancy: float
    """The share of the slots that take part in an average turn. It is low where a few episodes outlast the rest."""
    sync_s: float
    switch_s: float
    """The seconds of a step that go into leaving a shared GPU and coming back to it."""
    turn_s: float = 0.0
    """What each turn takes beyond its two calls, in messages, resets and bookkeeping."""


class StepTime(NamedTuple):
    """The predicted time of a step and of its parts, in seconds."""

    step: float
    collect: float
    train: float
    other: float
    """Sending the weights, and switching roles on shared GPUs."""


def predict(config: Config, plan: Plan, costs: Costs) -> StepTime:
    collect = _collect_seconds(config, plan, costs)
    train = costs.trainer.seconds(costs.trained / len(plan.by_role["trainer"]))
    other = costs.sync_s + (costs.switch_s if plan.sleepers and not plan.in_process else 0)
    return StepTime((max(collect, train) if plan.overlaps(config) else collect + train) + other, collect, train, other)


def turns(config: Config, costs: Costs) -> float:
    """Return how many turns each collector takes in a step."""
    return costs.collected / (config.slots * _occupancy(config, costs))


def device_of(placed: WorkerPlacement) -> tuple[int, tuple[int, ...]]:
    """Return what a worker computes on: some GPUs of a node, or with none, the node's cores."""
    return placed.node, placed.gpus


def _occupancy(config: Config, costs: Costs) -> float:
    """Under lag, the next steps' episodes fill the slots that this step's have left."""
    return min(1.0, costs.occupancy * (1 + config.run.max_lag)) if config.streams else costs.occupancy


def _collect_seconds(config: Config, plan: Plan, costs: Costs) -> float:
    """A collector's turn is an engine's call and then a simulator's, or longer if it has to queue for either."""
    occupancy, envs = _occupancy(config, costs), plan.by_role["env"]
    on_device = Counter(device_of(envs[shard.env]) for shard in plan.env_shards)
    on_engine = Counter(shard.engine for shard in plan.env_shards)

    def turn_seconds(shard: EnvShard) -> float:
        rows, env = len(shard.slots) * occupancy, envs[shard.env]
        beside, served = on_device[device_of(env)], on_engine[shard.engine]
        # Collectors take turns on a GPU. On a CPU each has its share of the cores.
        env_s = costs.env.seconds(rows if env.gpus else rows * beside)
        env_queue_s = env_s * beside if env.gpus else env_s
        # If an engine merges requests, its collectors fall into two sets: one is served while the other simulates.
        calls = min(served, 2) if config.streams or config.engine.standalone else served
        engine_queue_s = calls * costs.engine.seconds(rows * served / calls)
        return max(env_s + costs.engine.seconds(rows) + costs.turn_s, env_queue_s, engine_queue_s)

    seconds = [turn_seconds(shard) for shard in plan.env_shards]
    if config.streams:  # The faster collectors take more of the groups.
        return turns(config, costs) * statistics.harmonic_mean(seconds, [len(each.slots) for each in plan.env_shards])
    return turns(config, costs) * max(seconds)
