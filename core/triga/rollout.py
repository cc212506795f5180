"""Gathering one step's batch from the collectors. The runner sees its episodes' rows, and never its frames."""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triga.algorithms.advantages import flat
from triga.batch import Batch
from triga.collector import Collector, State
from triga.config import Config
from triga.ragged import Columns, concat, move, size, take
from triga.runtime import Parcel, Runtime
from triga.schedule import training_episodes
from triga_envs import End

log = logging.getLogger(__name__)

_BOOKKEEPING = ("size", "number", "group", "task", "seed", "end", "bootstrap", "actions", "tokens", "version")


@dataclass(frozen=True)
class Rollout:
    parcels: Sequence[Parcel[Batch]]
    episodes: Columns
    """`Batch.episodes`, with each one's count of `actions` and `tokens`, and its oldest weight `version`."""
    states: Sequence[Parcel[State]] = ()
    """Under a horizon, each collector's episodes in flight at the batch's end. It may have gone on since."""
    kept: Tensor | None = None
    """The groups to train on, if not all."""
    restarts: int = 0
    """Of failed simulators, while it was collected."""

    @staticmethod
    def concat(parts: Sequence["Rollout"]) -> "Rollout":
        parcels = [parcel for part in parts for parcel in part.parcels]
        states = [state for part in parts for state in part.states]
        restarts = sum(part.restarts for part in parts)
        return Rollout(parcels, concat(part.episodes for part in parts), states, None, restarts)

    def batch(self) -> Batch:
        """Fetch the batch, in an order that does not depend on the collectors. For a trainer to call."""
        batch = Batch.concat([parcel() for parcel in self.parcels])
        order = self.episodes["number"].argsort()
        if self.kept is not None:
            order = order[torch.isin(self.episodes["group"][order], self.kept)]
        if torch.equal(order, torch.arange(size(self.episodes))):
            return batch
        return batch.select(order.to(batch.episodes["number"].device))

    def outcomes(self) -> Columns:
        """Success, return, length and the environment's measures, for the episodes that ended."""
        ended = take(self.episodes, self.episodes["end"] != End.OPEN)
        return {name: column for name, column in ended.items() if name not in _BOOKKEEPING}

    def metrics(self) -> dict[str, float | None]:
        """Over all that was collected, kept or not. The means are None if no episode ended."""
        outcomes = self.outcomes()
        means = {name: float(column.double().mean()) if len(column) else None for name, column in outcomes.items()}
        counts = {"env_steps": int(self.episodes["actions"].sum()), "tokens": int(self.episodes["tokens"].sum())}
        counts |= {"perf/simulator_restarts": self.restarts} if self.restarts else {}
        return {"reward": means.pop("return"), **means, "episodes": size(outcomes), **counts}


async def _collect(
    wrap: Callable[[Any], Parcel], work: Callable[..., Awaitable[Batch]], collector: Collector, *, state: bool = False
) -> Rollout:
    """Runs in the collector's worker."""
    before = collector.restarts
    batch = await work(collector)
    summary = {
        "actions": batch.offsets("episode", "action").diff(),
        "tokens": batch.offsets("episode").diff(),
        "version": batch.decisions["version"][batch.offsets("episode", "decision")[:-1]],
    }
    states = [wrap(collector.state())] if state else []
    return Rollout([wrap(batch)], move(batch.episodes | summary, "cpu"), states, None, collector.restarts - before)


async def run_episodes(
    runtime: Runtime,
    episodes: Columns,
    temperature: float | None,
    *,
    train: bool = True,
    record: Mapping[int, str] | None = None,
) -> Rollout:
    """`Collector.run`, with the groups shared out in order among the collectors."""
    calls = []
    shares = episodes["group"].unique().tensor_split(len(runtime.collectors))
    for groups in filter(len, shares):
        share = take(episodes, torch.isin(episodes["group"], groups))
        work = partial(Collector.run, episodes=share, temperature=temperature, train=train, record=record)
        calls.append(partial(_collect, runtime.wrap, work))
    return Rollout.concat(await runtime.on_collectors(calls))


async def gather(config: Config, runtime: Runtime, issued: int) -> tuple[Rollout, int]:
    """A step's training data. `issued` counts the groups drawn so far; the new count is returned too."""
    rollout, algorithm = config.rollout, config.algorithm
    multiple = rollout.groups if config.run.epochs else 1
    schedule = partial(
        training_episodes, runtime.spec, config.run.seed, rollout.group_size, shuffle=rollout.shuffle, multiple=multiple
    )
    temperature = None if algorithm.imitates else rollout.temperature
    if rollout.horizon:
        turns = math.ceil(rollout.horizon / runtime.spec.chunk)
        work = partial(Collector.advance, schedule=schedule, turns=turns, temperature=temperature)
        calls = [partial(_collect, runtime.wrap, work, state=True)] * len(runtime.collectors)
        return Rollout.concat(await runtime.on_collectors(calls)), issued

    rounds: list[Rollout] = []
    drawn, wanted = 0, rollout.groups
    while True:
        numbers = torch.arange(wanted * rollout.group_size) + (issued + drawn) * rollout.group_size
        rounds.append(await run_episodes(runtime, schedule(numbers), temperature))
        drawn += wanted
        result = Rollout.concat(rounds)
        if not algorithm.resamples:
            return result, issued + drawn
        group = result.episodes["group"]
        useful = group[~flat(result.episodes["return"], group)].unique()
        missing = rollout.groups - len(useful)
        if missing <= 0 or len(rounds) > algorithm.resample_rounds:
            break
        # As many as should fill the batch, at the rate seen so far.
        wanted = min(rollout.groups, math.ceil(missing * drawn / max(1, len(useful))))
    if missing > 0:
        log.warning(
            f"resampling gave up after algorithm.resample_rounds={algorithm.resample_rounds}: the returns differed "
            f"in {len(useful)} of {drawn} groups, and {rollout.groups} were wanted. The step goes on with those."
        )
    return replace(result, kept=useful[: rollout.groups] if len(useful) else group[:1]), issued + drawn
