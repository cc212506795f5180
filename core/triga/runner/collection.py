"""Gathering one step's batch from the collectors. The runner sees its episodes' rows, and never its frames."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triga.bad_values import Flaw
from triga.batch import Batch, EpisodeTable
from triga.config import Config
from triga.ragged import Columns, segment_sum, take
from triga.rollout.collector import Collector, Sample, State
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import training_episodes
from triga.rollout.sources import Schedule
from triga.runner import outcomes, resampling
from triga.runner.group_queue import Cursor
from triga.runner.outcomes import ActionSums
from triga.table import Table
from triga.workers.handle import Worker
from triga.workers.runtime import Runtime
from triga_envs import End, Spec


@dataclass(frozen=True)
class EpisodeCounts(Table):
    """What each episode's row holds at the levels below it. Every column is [episodes]."""

    actions: Tensor
    tokens: Tensor
    oldest_version: Tensor
    version_sums: Tensor
    """The sum, over its tokens, of the version that sampled each."""
    action_sums: ActionSums | None
    """They are None unless a policy sampled actions that are vectors."""


@dataclass(frozen=True)
class Rollout:
    """What the runner knows of a step's data. On Ray, its frames and tokens stay with the collectors."""

    batches: Sequence[Batch]
    episodes: EpisodeTable
    counts: EpisodeCounts
    states: Sequence[State] = ()
    """Under a horizon, each collector's episodes in flight at the batch's end. It may have gone on since."""
    kept_groups: Tensor | None = None
    """The groups to train on, if dynamic sampling has dropped some."""
    restarts: int = 0
    """The number of simulators that were restarted while this was collected."""

    @staticmethod
    def concat(parts: Sequence["Rollout"]) -> "Rollout":
        return Rollout(
            batches=[batch for part in parts for batch in part.batches],
            episodes=EpisodeTable.concat([part.episodes for part in parts]),
            counts=EpisodeCounts.concat([part.counts for part in parts]),
            states=[state for part in parts for state in part.states],
            restarts=sum(part.restarts for part in parts),
        )

    @property
    def bad_count(self) -> int:
        return int((self.episodes.flaw != Flaw.NONE).sum())

    @property
    def sizes(self) -> tuple[int, int]:
        """The decisions of all episodes, and of the longest."""
        return int(self.episodes.num_decisions.sum()), int(self.episodes.num_decisions.max())

    @property
    def oldest_version(self) -> int:
        return int(self.counts.oldest_version.min())

    @property
    def mean_version(self) -> float:
        return int(self.counts.version_sums.sum()) / int(self.counts.tokens.sum())

    def trainable(self) -> Tensor:
        """Return [episodes], true for those that the trainer gets."""
        sound = self.episodes.flaw == Flaw.NONE
        return sound if self.kept_groups is None else sound & torch.isin(self.episodes.group, self.kept_groups)

    def with_outliers(self, numbers: Sequence[int]) -> "Rollout":
        """Mark the episodes in which the trainer has found an outlier."""
        found = torch.isin(self.episodes.number, torch.tensor(numbers, dtype=torch.int64))
        return replace(self, episodes=replace(self.episodes, flaw=self.episodes.flaw.masked_fill(found, Flaw.OUTLIER)))

    def batch(self) -> Batch:
        """Return the batch to train on, in an order that does not depend on the collectors."""
        batch = Batch.concat(self.batches)
        order = self.episodes.number.argsort()
        order = order[self.trainable()[order]]
        if torch.equal(order, torch.arange(len(self.episodes))):
            return batch
        return batch.select(order.to(batch.episodes.number.device))

    def metrics(self, spec: Spec) -> dict[str, Any]:
        """Average over all the sound episodes that ended, kept or not. The means are None if there are none."""
        sound = self.episodes.flaw == Flaw.NONE
        ended = self.episodes[sound & (self.episodes.end != End.OPEN)]
        means = outcomes.means(outcomes.columns(ended))
        counts = {"env_steps": int(self.counts.actions.sum()), "tokens": int(self.counts.tokens.sum())}
        counts |= {"perf/simulator_restarts": self.restarts} if self.restarts else {}
        counts |= {"bad_episodes": self.bad_count} if self.bad_count else {}
        if failed := len(self.episodes.group[self.episodes.flaw == Flaw.FAILED].unique()):
            counts["failed_groups"] = failed
        if self.kept_groups is not None:
            counts["filtered_groups"] = len(self.episodes.group.unique()) - len(self.kept_groups)
        metrics = {"reward": means.pop("return"), **means, "episodes": len(ended), **counts}
        for name, own in outcomes.by_subset(spec, ended).items():
            metrics |= outcomes.means({f"task/{name}/success": own.success, f"task/{name}/reward": own.total_reward})
        if self.counts.action_sums is not None:
            order = self.episodes.number.argsort()  # so that no sum's rounding depends on the collectors
            metrics |= self.counts.action_sums[order[sound[order]]].metrics()
        return metrics


Store = Callable[[Batch], Batch]


async def _run(
    collector: Collector, store: Store, episodes: Columns, acting: Acting, record: Mapping[int, str] | None
) -> Rollout:
    """Run episodes, and store their batch. This runs in the collector's worker, as does `_advance`."""
    restarts = collector.restarts
    batch = await collector.run(episodes, acting, record)
    return summarize(batch, collector.spec, store, collector.restarts - restarts)


async def _advance(
    collector: Collector, store: Store, schedule: Schedule, turns: int, temperature: float | None, sample: Sample | None
) -> Rollout:
    restarts = collector.restarts
    batch = await collector.advance(schedule, turns, temperature, sample)
    return replace(summarize(batch, collector.spec, store, collector.restarts - restarts), states=[collector.state()])


def summarize(batch: Batch, spec: Spec, store: Store, restarts: int) -> Rollout:
    first_decisions = batch.offsets("episode", "decision")[:-1]
    counts = EpisodeCounts(
        actions=batch.offsets("episode", "action").diff(),
        tokens=batch.offsets("episode").diff(),
        oldest_version=batch.decisions.version[first_decisions],
        version_sums=_version_sums(batch),
        action_sums=ActionSums.of(batch, spec),
    )
    return Rollout([store(batch)], batch.episodes.to("cpu"), counts.to("cpu"), restarts=restarts)


def _version_sums(batch: Batch) -> Tensor:
    if batch.tokens is not None and batch.tokens.version is not None:
        return segment_sum(batch.tokens.version, batch.offsets("episode"))
    by_decision = batch.decisions.version * batch.offsets("decision").diff()
    return segment_sum(by_decision, batch.offsets("episode", "decision"))


async def run_episodes(
    runtime: Runtime,
    episodes: Columns,
    acting: Acting,
    record: Mapping[int, str] | None = None,
    collectors: Sequence[Worker[Collector]] = (),
) -> Rollout:
    """Call `Collector.run`, with the groups shared out in order among the run's own collectors, or these."""
    await runtime.wake_engines()
    calls = []
    shares = episodes["group"].unique().tensor_split(len(collectors or runtime.collectors))
    for index, groups in enumerate(filter(len, shares)):
        share = take(episodes, torch.isin(episodes["group"], groups))
        arguments = (runtime.store, share, acting, record)
        if collectors:
            calls.append(collectors[index].call(_run, *arguments))
        else:
            calls.append(runtime.on_collector(index, _run, *arguments))
    return Rollout.concat(await asyncio.gather(*calls))


def schedule_of(config: Config, spec: Spec) -> Schedule:
    rollout = config.rollout
    multiple = rollout.groups if config.run.epochs else 1
    return partial(
        training_episodes, spec, config.run.seed, rollout.group_size, shuffle=rollout.shuffle, multiple=multiple
    )


def temperature_of(config: Config) -> float | None:
    """Return the temperature for training episodes, or None if the environment's expert acts in them."""
    return None if config.collecting.expert_acts else config.rollout.temperature


def episode_numbers(groups: Sequence[int], group_size: int) -> Tensor:
    return (torch.tensor(groups)[:, None] * group_size + torch.arange(group_size)).flatten()


async def gather(
    config: Config, runtime: Runtime, cursor: Cursor, sample: Sample | None = None
) -> tuple[Rollout, Cursor]:
    """Collect a step's training data, in an order that does not depend on timing. Also return the cursor after it."""
    if config.rollout.horizon:
        return await _gather_turns(
            config, runtime, math.ceil(config.rollout.horizon / runtime.spec.chunk), sample
        ), cursor
    collected, cursor = await _gather_groups(config, runtime, cursor, config.rollout.groups, sample)
    if not config.collecting.resample_rounds:
        return collected, cursor
    for _ in range(config.collecting.resample_rounds):
        if not (count := resampling.next_round_size(config, collected.episodes)):
            break
        more, cursor = await _gather_groups(config, runtime, cursor, count, None)
        collected = Rollout.concat([collected, more])
    return replace(collected, kept_groups=resampling.kept_groups(config, collected.episodes)), cursor


async def _gather_turns(config: Config, runtime: Runtime, turns: int, sample: Sample | None) -> Rollout:
    arguments = (runtime.store, schedule_of(config, runtime.spec), turns, temperature_of(config))
    await runtime.wake_engines()
    calls = [
        runtime.on_collector(index, _advance, *arguments, None if index else sample)
        for index in range(len(runtime.collectors))
    ]
    return Rollout.concat(await asyncio.gather(*calls))


async def _gather_groups(
    config: Config, runtime: Runtime, cursor: Cursor, count: int, sample: Sample | None
) -> tuple[Rollout, Cursor]:
    groups, cursor = cursor.draw(count)
    numbers = episode_numbers(groups, config.rollout.group_size)
    one_of_each_group_first = numbers.view(count, -1).T.flatten()
    record = sample.paths(one_of_each_group_first) if sample else None
    episodes = schedule_of(config, runtime.spec)(numbers)
    return await run_episodes(runtime, episodes, Acting(temperature_of(config)), record), cursor
