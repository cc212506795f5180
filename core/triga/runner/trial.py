"""A few steps that are only timed, for `placement=auto` and `triga doctor`. Nothing that they learn is kept."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from triga.batch import Batch
from triga.config import Config
from triga.rollout.live_episodes import Acting
from triga.runner import collection
from triga.runner.collection import Rollout
from triga.runner.group_queue import Cursor
from triga.training import self_check
from triga.training.protocol import Trainer
from triga.workers.measured_costs import SMALL_STEP
from triga.workers.runtime import Launcher, Runtime

_SMALL_SHARE = 4
"""A small step fills one slot in this many."""


class Timing(NamedTuple):
    """What a small step took, after two that compiled what it needs."""

    start_s: float
    decisions: int
    collecting_rate: float
    training_rate: float
    peak_gb: float
    verdicts: list[self_check.CheckResult]


def settings(config: Config) -> Config:
    """Return the settings under which a trial's first step already trains, and its phases take turns."""
    return replace(config, run=replace(config.run, max_lag=0), replay=replace(config.replay, start_decisions=0))


def time_step(config: Config, launch: Launcher) -> Timing:
    return asyncio.run(_time_step(config, launch))


async def _time_step(config: Config, launch: Launcher) -> Timing:
    launched = time.perf_counter()
    async with launch(config) as runtime:
        workers = (*runtime.engines, *runtime.trainers)
        await asyncio.gather(*(worker.call(self_check.begin_report) for worker in workers))
        await _prepare(runtime)
        for step in (1, 2, 3):
            began = time.perf_counter()
            collected = await _collect(config, runtime, is_small=True)
            between = time.perf_counter()
            await _train(config, runtime, collected, step)
            ended = time.perf_counter()
            trainers, engines = await runtime.usage()
        decisions, _ = collected.sizes
        return Timing(
            start_s=began - launched,
            decisions=decisions,
            collecting_rate=decisions / (between - began),
            training_rate=decisions / (ended - between),
            peak_gb=max(usage.peak_bytes for usage in (*trainers, *engines)) / 1e9,
            verdicts=[verdict for worker in workers for verdict in await worker.call(self_check.end_report)],
        )


async def _prepare(runtime: Runtime) -> None:
    await runtime.on_trainers(Trainer.memory_dry_run, runtime.spec, runtime.reserved_bytes, uses_spare=True)
    await runtime.publish(0)


async def _train(config: Config, runtime: Runtime, collected: Rollout, step: int) -> None:
    if collected.trainable().any():
        await runtime.on_batch(Trainer.train_step, _with_random_rewards(config, collected), step)
    await runtime.publish(step)


def write_trace(config: Config, launch: Launcher, path: Path) -> None:
    """Time a whole step and a small one, since two sizes tell a call's fixed cost from that of its rows."""
    asyncio.run(_write_trace(config, launch, path))


async def _write_trace(config: Config, launch: Launcher, path: Path) -> None:
    async with launch(config) as runtime:
        await _prepare(runtime)
        tracer = runtime.monitor.tracer
        # The first of each size compiles what that size needs.
        for step, name in enumerate(["warm-up", SMALL_STEP, "warm-up", "step"], 1):
            with tracer.span(name):
                collected = await _collect(config, runtime, is_small=step <= 2)
                tracer.note_rollout(*collected.sizes)
                await _train(config, runtime, collected, step)
        await runtime.monitor.busy()
        runtime.monitor.write_trace(path)


async def _collect(config: Config, runtime: Runtime, *, is_small: bool) -> Rollout:
    if not is_small:
        return (await collection.gather(config, runtime, Cursor()))[0]
    group_size = config.rollout.group_size
    groups = max(len(runtime.collectors), config.slots // group_size // _SMALL_SHARE)
    episodes = collection.schedule_of(config, runtime.spec)(collection.episode_numbers(range(groups), group_size))
    return await collection.run_episodes(runtime, episodes, Acting(collection.temperature_of(config)))


def _with_random_rewards(config: Config, collected: Rollout) -> Batch:
    """Return the batch with rewards that differ. An untrained policy's groups are flat, and the trainer skips those."""
    if collected.kept_groups is not None:
        collected = replace(collected, kept_groups=collected.episodes.group.unique()[: config.rollout.groups])
    batch = collected.batch()
    rewards = batch.actions.reward
    noise = torch.rand(len(rewards), generator=torch.Generator().manual_seed(0)).to(rewards)
    return replace(batch, actions=replace(batch.actions, reward=noise))
