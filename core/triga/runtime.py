"""Where workers live. The runner reaches them only through `Runtime`; `in_process` keeps them all in this process."""

import asyncio
import inspect
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch

from triga.batch import Batch
from triga.collector import Collector
from triga.config import Config
from triga.device import Compute
from triga.engine import Engine
from triga.policy import Policy
from triga.training.protocol import Trainer
from triga_envs import Spec, UserError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Worker(Protocol[T_co]):
    async def call(self, function: Callable[[T_co], Any]) -> Any:
        """Apply a function to the worker's object, where that lives, and await it there if it is a coroutine."""
        ...


Parcel = Callable[[], Batch]
"""A batch that stays where it was collected until a trainer calls for it."""


@dataclass(frozen=True)
class Runtime:
    spec: Spec
    collectors: Sequence[Worker[Collector]]
    trainers: Sequence[Worker[Trainer]]
    wrap: Callable[[Batch], Parcel]
    """Called in a collector's worker."""
    publish: Callable[[int], Awaitable[None]]
    """Give every engine the trainer's weights, as this version."""

    async def on_trainers(self, function: Callable[[Trainer], T]) -> T:
        return (await asyncio.gather(*(trainer.call(function) for trainer in self.trainers)))[0]

    async def on_collectors(self, function: Callable[[Collector], Any]) -> list[Any]:
        return await asyncio.gather(*(collector.call(function) for collector in self.collectors))


@dataclass(frozen=True)
class Local(Generic[T]):
    """A worker in this process."""

    target: T

    async def call(self, function: Callable[[T], Any]) -> Any:
        result = function(self.target)
        return await result if inspect.isawaitable(result) else result


@asynccontextmanager
async def in_process(config: Config) -> AsyncIterator[Runtime]:
    """One device. Engine and trainer share the policy, so publishing moves no tensor.

    Environments start first: they are where a mistyped task or data file shows, and they size the policy.
    """
    bounds = [config.slots * shard // config.env.shards for shard in range(config.env.shards + 1)]
    shards = list(itertools.starmap(range, itertools.pairwise(bounds)))
    async with AsyncExitStack() as stack:

        async def start(slots: range) -> Any:
            env = await config.env.start(config, len(slots))
            stack.push_async_callback(env.close)
            return env

        envs = await asyncio.gather(*map(start, shards))
        spec = envs[0].spec
        check_fit(config, spec)
        compute = Compute.detect(config.trainer.precision)
        policy = build_policy(config, spec, compute)
        engine: Engine = config.engine.build(policy, compute)
        yield Runtime(
            spec=spec,
            collectors=[Local(Collector(e, engine, s, config.slots)) for e, s in zip(envs, shards, strict=True)],
            trainers=[Local(config.trainer.build(config, policy, compute))],
            wrap=lambda batch: lambda: batch,
            publish=lambda version: engine.load((), version),
        )


def build_policy(config: Config, spec: Spec, compute: Compute) -> Policy:
    """The same initial weights in every worker."""
    torch.manual_seed(config.run.seed)
    return config.policy.build(config, spec, compute).to(compute.device).eval()


def check_fit(config: Config, spec: Spec) -> None:
    """The constraints that only a started environment can settle."""
    if not spec.expert and (config.algorithm.imitates or config.warmup.episodes):
        asked = f"algorithm={config.algorithm.name}" if config.algorithm.imitates else "warmup.episodes"
        raise UserError(f"{asked} needs demonstrations, but {spec.tasks[0]} has no expert to give them.")
