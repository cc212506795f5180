"""Engines make decisions for collectors. The `hf` engine does so with a `Policy`."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from triga import capabilities
from triga.capabilities import AugmentsDemonstrations, HasBatcher, Request, TruncatesSampling
from triga.compilation.padding import padded_rows
from triga.config import EngineConfig
from triga.device import Compute
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns, device_of, take
from triga.rollout.batching import Gate, MergingBatcher, RequestQueue
from triga.training import dither, self_check
from triga.training.memory.offload import CpuOffloader, changing_and_frozen
from triga.truncation import Truncation
from triga.weights import Bucket, assign
from triga_envs.errors import EngineOutOfMemory, first_line, is_out_of_memory

R = TypeVar("R")


class Batching(Enum):
    """What else may be in the batch in which a decision is made, and so may change its rounding."""

    ALONE = auto()
    """Only the call's own decisions, so that nothing depends on timing."""
    INVARIANT = auto()
    """Not even those may change it: see `Policy.eval_batch_size`."""
    MERGED = auto()
    """Whatever is waiting. Such a call is held while the engine is paused."""


class ActOptions(NamedTuple):
    """How an engine is to sample, beside the temperature."""

    batching: Batching = Batching.ALONE
    truncation: Truncation | None = None
    """Narrows the sampling of an evaluation, which is never merged."""


ACT_DEFAULTS = ActOptions()


class Engine(Protocol):
    """What makes a collector's decisions, with the newest weights that it was given.

    No call blocks the event loop. Decisions come back on the device that the observations were on.
    """

    reads: Sequence[str] | None
    """The observations that its policy reads, or None if it may read any."""

    async def act(
        self, obs: Columns, keys: Tensor, temperature: float, options: ActOptions = ACT_DEFAULTS
    ) -> Decisions:
        """Sample a decision for each observation."""
        ...

    async def encode(self, obs: Columns, chunks: Column, keys: Tensor | None = None) -> Decisions:
        """Turn an expert's chunks into decisions. With `keys`, the policy may augment the observations."""
        ...

    async def load(self, buckets: Iterable[Bucket], version: int) -> None:
        """Take new weights. Iterating may block, and a bucket lasts until the next.

        Nothing is sampled meanwhile. A merged decision that is half made keeps its tokens, and goes on afterwards.
        """
        ...

    async def restore(self, checkpoint: Path, version: int) -> None:
        """Take the policy's weights from a checkpoint's folder, for an evaluation that has no trainer."""
        ...

    async def pause(self) -> None:
        """Stop working on merged calls, until `resume`. No token is lost."""
        ...

    async def resume(self) -> None: ...

    async def sleep(self) -> None:
        """Leave the device's memory to another role."""
        ...

    async def wake(self) -> None: ...


class HFEngine:
    """The engine that runs a `Policy` as it is, in one thread."""

    def __init__(self, config: EngineConfig, policy: Policy, compute: Compute) -> None:
        self._config, self._policy, self._compute = config, policy, compute
        self._version = 0
        self._is_checked = not policy.compiler.enabled
        self._offloader = CpuOffloader(compute)
        self._thread = ThreadPoolExecutor(1, "engine")
        own_batcher = policy.batcher(config.batch_decisions) if isinstance(policy, HasBatcher) else None
        self._batcher = MergingBatcher(self._act, config.batch_decisions) if own_batcher is None else own_batcher
        self._requests = RequestQueue(self._batcher, self._advance)
        self._gate = Gate()
        self.reads = policy.reads

    async def act(
        self, obs: Columns, keys: Tensor, temperature: float, options: ActOptions = ACT_DEFAULTS
    ) -> Decisions:
        if options.batching == Batching.MERGED:
            return await self._act_with_others(obs, keys, temperature)
        await self._check_once(obs)
        rows = self._policy.eval_batch_size if options.batching == Batching.INVARIANT else None
        fixed_rows = rows and (1 if self._compute.device.type == "cpu" else min(rows, self._config.batch_decisions))
        act = partial(self._policy.act, temperature=temperature)
        if options.truncation:
            assert isinstance(self._policy, TruncatesSampling)
            act = partial(self._policy.act_truncated, temperature=temperature, truncation=options.truncation)

        def decide() -> Decisions:
            self._batcher.interrupt()  # It may share a cache with `act`.
            return self._decide(obs, keys, act, fixed_rows)

        return await self._run(decide)

    async def _act_with_others(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        if not self._is_checked:
            await self._gate.passed()  # A paused engine may be asleep.
            await self._check_once(obs)
        return await self._requests.ask(obs, keys, temperature)

    async def encode(self, obs: Columns, chunks: Column, keys: Tensor | None = None) -> Decisions:
        def encode() -> Decisions:
            seen = obs
            if keys is not None and isinstance(self._policy, AugmentsDemonstrations):
                seen = self._policy.augment_demonstrations(obs, keys)
            return self._decide(seen, chunks, self._policy.encode)

        await self._gate.passed()
        return await self._run(encode)

    async def load(self, buckets: Iterable[Bucket], version: int) -> None:
        def copy() -> None:
            self._batcher.interrupt()
            targets = self._policy.tensors()
            for bucket in buckets:
                assign(targets, bucket, complete=False)
            self._version = version

        await self._run(copy)

    async def restore(self, checkpoint: Path, version: int) -> None:
        await self._run(lambda: dither.fill_as_run(self._policy.tensors(), checkpoint))
        self._version = version

    async def pause(self) -> None:
        self._gate.close()
        await self._run(self._batcher.interrupt)

    async def resume(self) -> None:
        self._gate.open()

    async def sleep(self) -> None:
        def leave() -> None:
            self._batcher.interrupt()
            capabilities.free_graphs(self._policy)
            self._offloader.offload(*changing_and_frozen(self._policy))

        await self._run(leave)

    async def wake(self) -> None:
        await self._run(self._offloader.reload)

    async def _check_once(self, obs: Columns) -> None:
        """Hold the compiled path to the plain one, now that there are real weights and real observations."""
        if not self._is_checked:
            self._is_checked = True  # The one thread keeps other calls waiting.
            await self._run(partial(self_check.acting, self._policy, obs, self._compute))

    async def _run(self, work: Callable[[], R]) -> R:
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise EngineOutOfMemory(
                f"the engine ran out of memory: {first_line(error)[:200]}\nIt needs less with a lower "
                "engine.batch_decisions."
            ) from None

    async def _advance(self, arrived: Sequence[Request]) -> dict[int, Decisions]:
        def advance() -> dict[int, Decisions]:
            for request in arrived:
                self._batcher.add(request)
            with torch.no_grad(), self._compute.autocast():
                return self._batcher.advance(self._version)

        await self._gate.passed()
        return await self._run(advance)

    def _act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        return self._decide(obs, keys, partial(self._policy.act, temperature=temperature))

    @torch.no_grad()
    def _decide(
        self, obs: Columns, given: Column, decide: Callable[..., Decisions], fixed_rows: int | None = None
    ) -> Decisions:
        """Run `decide` in batches that the engine's limit allows.

        With `fixed_rows`, the policy always gets that many rows. The last is repeated to fill them.
        """
        here = self._compute.device
        home = device_of(given)
        count, fillers = len(given), -len(given) % (fixed_rows or 1)
        limit = fixed_rows or self._config.batch_decisions

        def decide_on_device(obs: Columns, given: Column) -> Decisions:
            decisions = decide(self._policy.to_device(obs, here), given.to(here))
            return decisions._replace(version=self._version).to(home)

        with self._compute.autocast():
            if count <= limit and not fillers:
                return decide_on_device(obs, given)
            every = padded_rows(count, count + fillers).to(home)
            parts = [decide_on_device(take(obs, rows), given[rows]) for rows in every.split(limit)]
        return Decisions.concat(parts).between(0, count)
