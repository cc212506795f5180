"""A few steps that are only timed, for `placement=auto`. Nothing that they learn is kept."""

import asyncio
from pathlib import Path

from triga.config import Config
from triga.runner import collection
from triga.runner.collection import Rollout
from triga.runner.group_queue import Cursor
from triga.runtime.measured_costs import SMALL_STEP
from triga.runtime.workers import Launcher, Runtime
from triga.training.protocol import Trainer

_SMALL_SHARE = 4
"""A small step fills one slot in this many."""


def write_trace(config: Config, launch: Launcher, path: Path) -> None:
    """Time a whole step and a small one, since two sizes tell a call's fixed cost from that of its rows."""
    asyncio.run(_write_trace(config, launch, path))


async def _write_trace(config: Config, launch: Launcher, path: Path) -> None:
    async with launch(config) as runtime:
        await runtime.on_trainers(Trainer.memory_dry_run, runtime.spec, runtime.reserved_bytes, uses_spare=True)
        await runtime.publish(0)
        # The first two compile whatever their sizes need.
        for step, name in enumerate(["warm-up", "warm-up", SMALL_STEP, "step"], 1):
            with runtime.monitor.tracer.span(name):
                collected = await _collect(config, runtime, is_small=step % 2 == 1)
                if collected.trainable().any():
                    await runtime.on_batch(Trainer.train_step, collected.batch(), step)
                await runtime.publish(step)
        await runtime.monitor.busy()
        runtime.monitor.write_trace(path)


async def _collect(config: Config, runtime: Runtime, *, is_small: bool) -> Rollout:
    if not is_small:
        return (await collection.gather(config, runtime, Cursor()))[0]
    group_size = config.rollout.group_size
    groups = max(len(runtime.collectors), config.slots // group_size // _SMALL_SHARE)
    episodes = collection.schedule_of(config, runtime.spec)(collection.episode_numbers(range(groups), group_size))
    temperature = None if config.algorithm.imitates else config.rollout.temperature
    return await collection.run_episodes(runtime, episodes, temperature)
