"""The `Engine` protocol, over a back end that batches requests continuously."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from triga.policy import Decisions
from triga.ragged import Column, Columns, Ragged
from triga.training import store
from triga.truncation import Truncation
from triga.weights import Bucket, buckets
from triga_reasoning.engines.model import Model

_BUCKET_BYTES = 2**27


class Request(NamedTuple):
    prompt: list[int]
    """An image's placeholder is not expanded: the back end does that."""
    images: list[Any]
    seed: int
    temperature: float
    truncation: Truncation


class Completion(NamedTuple):
    ids: Sequence[int]
    """The sampled ids, with the stop token if one ended the completion."""
    logprobs: Sequence[float]
    """The log-probs of the sampled ids, at the request's temperature."""


class Backend(Protocol):
    """It runs inside `async with`. Only `complete` is ever called while another call is under way."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def complete(self, request: Request) -> Completion: ...

    async def load_weights(self, buckets: AsyncIterator[Bucket]) -> None: ...

    async def load_adapter(self, folder: Path) -> None:
        """Load a LoRA adapter in place of the last. The folder is gone afterwards."""
        ...

    async def clear_cache(self) -> None: ...

    async def sleep(self) -> None:
        """Drop the cache, and keep the weights in host memory."""
        ...

    async def wake_weights(self) -> None: ...

    async def wake_cache(self) -> None: ...


class BatchingEngine:
    """Each decision is a request with its own seed. A group shares its prompt through the back end's prefix cache."""

    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._backend = model, backend
        self._version, self._has_cache = 0, True
        self._lock = asyncio.Lock()
        self._running: set[asyncio.Future[list[Completion]]] = set()

    async def act(
        self,
        obs: Columns,
        keys: Tensor,
        temperature: float,
        batch_invariant: bool = False,
        truncation: Truncation | None = None,
    ) -> Decisions:
        """Sample a completion for each prompt.

        `batch_invariant` is not honoured, as for any language model: the back end chooses what runs together.
        """
        requests = await asyncio.to_thread(list, _requests(obs, keys, temperature, truncation or Truncation()))
        async with self._lock:
            if not self._has_cache:
                await self._backend.wake_cache()
                self._has_cache = True
            running, version = asyncio.gather(*map(self._backend.complete, requests)), self._version
            self._running.add(running)
            running.add_done_callback(self._running.discard)
        completions = await running
        lengths = torch.tensor([len(completion.ids) for completion in completions])
        chunks = Ragged.of(torch.tensor([token for completion in completions for token in completion.ids]), lengths)
        logprobs = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
        return Decisions(chunks, obs | {"completion": chunks}, lengths, {"logprob": logprobs}, version).to(keys.device)

    async def encode(self, obs: Columns, chunks: Column, keys: Tensor | None = None) -> Decisions:
        assert isinstance(chunks, Ragged)
        return Decisions(chunks, obs | {"completion": chunks}, chunks.lengths, {}, self._version)

    async def load(self, buckets: Iterable[Bucket], version: int) -> None:
        buckets = filter(None, map(_without_critic, buckets))
        async with self._idle():
            if self._model.policy.lora_rank:
                with TemporaryDirectory(prefix="triga_adapter_") as folder:
                    await asyncio.to_thread(self._write_adapter, buckets, Path(folder))
                    await self._backend.load_adapter(Path(folder))
            else:
                await self._backend.load_weights(self._as_stored(buckets))
                self._model.compute.release()  # the engine's own processes cannot free this one's cache
            await self._backend.clear_cache()
            self._version = version

    async def restore(self, checkpoint: Path, version: int) -> None:
        stored, device = store.JoinedTensors(store.load(checkpoint, "policy")), self._model.compute.device
        tensors = ((name, stored[name].to(device)) for name in stored)
        await self.load(buckets(tensors, _BUCKET_BYTES), version)

    async def sleep(self) -> None:
        async with self._idle():
            await self._backend.sleep()
            self._has_cache = False

    async def wake(self) -> None:
        """Bring the weights back to the GPU.

        The cache waits for the first decision, so that the trainer still has room while it sends its weights.
        """
        async with self._idle():
            await self._backend.wake_weights()

    @asynccontextmanager
    async def _idle(self) -> AsyncIterator[None]:
        """Run the body while no request does. Decisions under way finish first, and new ones wait."""
        async with self._lock:
            if self._running:
                await asyncio.wait(self._running)
            yield

    async def _as_stored(self, buckets: Iterable[Bucket]) -> AsyncIterator[Bucket]:
        stored = map(self._model.as_stored, buckets)
        while bucket := await asyncio.to_thread(next, stored, None):
            yield bucket

    def _write_adapter(self, buckets: Iterable[Bucket], folder: Path) -> None:
        tensors = {name: tensor.to("cpu", copy=True) for bucket in buckets for name, tensor in bucket.items()}
        self._model.write_adapter(tensors, folder)


def _without_critic(bucket: Bucket) -> Bucket:
    """Leave out the value head, which no back end has. The trainer computes the values itself."""
    return {name: tensor for name, tensor in bucket.items() if not name.startswith("value_head.")}


def _requests(obs: Columns, keys: Tensor, temperature: float, truncation: Truncation) -> Iterator[Request]:
    prompts, seeds = obs.get("bare_prompt", obs["prompt"]), (keys & (2**63 - 1)).tolist()
    assert isinstance(prompts, Ragged)
    for prompt, images, seed in zip(prompts.tuples(), _images(obs, len(keys)), seeds, strict=True):
        yield Request(list(prompt), images, seed, temperature, truncation)


def _images(obs: Columns, count: int) -> list[list[Any]]:
    if "images" not in obs:
        return [[] for _ in range(count)]
    from triga_reasoning.model.images import unpack

    column = obs["images"]
    return [unpack(row) for row in column.values.split(column.lengths.tolist())]
