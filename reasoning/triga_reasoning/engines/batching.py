"""The `Engine` protocol, over a back end that batches requests continuously."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from triga import seeds
from triga.policy import Decisions, is_critic
from triga.ragged import Column, Columns, Ragged
from triga.rollout.batching import Gate
from triga.rollout.engine import ACT_DEFAULTS, ActOptions
from triga.training.dither import WeightsAsRun
from triga.truncation import Truncation
from triga.weights import Bucket, buckets
from triga_envs import RunError
from triga_reasoning.engines.model import Model

_BUCKET_BYTES = 2**27
_ABORT_PERIOD_S = 0.2
_SEED_BITS = 2**63 - 1


class GenerationRequest(NamedTuple):
    """A request to vLLM or SGLang for one completion."""

    prompt: list[int]
    """An image's placeholder is not expanded: the back end does that."""
    images: list[Any]
    seed: int
    temperature: float
    truncation: Truncation
    max_tokens: int


class Generation(NamedTuple):
    """What vLLM or SGLang has sampled for one request."""

    ids: Sequence[int]
    """The sampled ids, with the stop token if one ended the completion."""
    logprobs: Sequence[float]
    """The log-probs of the sampled ids, at the request's temperature."""
    was_aborted: bool = False


class _Sampled(NamedTuple):
    """A completion, which may have taken several requests."""

    ids: list[int]
    logprobs: list[float]
    versions: list[int]


class Backend(Protocol):
    """What `BatchingEngine` asks of vLLM or SGLang.

    It runs inside `async with`. Only `complete` and `abort_all` are ever called while another call is under way.
    """

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def complete(self, request: GenerationRequest) -> Generation: ...

    async def abort_all(self) -> None:
        """Have the requests under way return what they have sampled. One that has only just been made may be missed."""
        ...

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
    """The engine that samples with vLLM or SGLang.

    Each decision is a request with its own seed. A group shares its prompt through the back end's prefix cache.

    New weights and a pause abort the requests under way. Each then goes on as a new request, whose prompt ends with
    what it had sampled. So every token's log-prob is exactly that of one version.
    """

    reads: Sequence[str] | None = None

    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._backend = model, backend
        self._version, self._has_cache = 0, True
        self._lock, self._gate = asyncio.Lock(), Gate()
        self._running: set[asyncio.Future[Generation]] = set()
        self._interruptions = 0

    async def act(
        self, obs: Columns, keys: Tensor, temperature: float, options: ActOptions = ACT_DEFAULTS
    ) -> Decisions:
        """Sample a completion for each prompt. The back end chooses what runs together, whatever the options say."""
        requests = _requests(obs, keys, temperature, options.truncation or Truncation(), self._model.max_new_tokens)
        completions = await asyncio.gather(*map(self._complete, await asyncio.to_thread(list, requests)))
        lengths = torch.tensor([len(completion.ids) for completion in completions])
        ids, logprobs, versions = (torch.tensor(list(chain(*column))) for column in zip(*completions, strict=True))
        chunks, tokens = Ragged.of(ids, lengths), {"logprob": logprobs, "version": versions}
        return Decisions(chunks, obs | {"completion": chunks}, lengths, tokens, int(versions.min())).to(keys.device)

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
        stored, device = WeightsAsRun(checkpoint), self._model.compute.device
        tensors = ((name, stored[name].to(device)) for name in stored)
        await self.load(buckets(tensors, _BUCKET_BYTES), version)

    async def pause(self) -> None:
        self._gate.close()
        async with self._idle():
            pass

    async def resume(self) -> None:
        self._gate.open()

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

    async def _complete(self, request: GenerationRequest) -> _Sampled:
        sampled, rest = _Sampled([], [], []), request
        while True:
            running, version, interruptions = await self._start(rest)
            part, earlier = await running, len(sampled.ids)
            if part.was_aborted and self._interruptions == interruptions:
                raise RunError("the engine gave up a request by itself. Its log may say why.")
            sampled.ids.extend(part.ids)
            sampled.logprobs.extend(part.logprobs)
            sampled.versions.extend([version] * len(part.ids))
            # No back end sees a stop string that began in an earlier request, and SGLang misses one of many tokens.
            if length := self._model.stop_strings.length(sampled.ids, checked=earlier):
                return _Sampled(*(column[:length] for column in sampled))  # type: ignore[arg-type]
            if not part.was_aborted or self._model.has_ended(sampled.ids):
                return sampled
            seed = int(seeds.key(request.seed, len(sampled.ids))) & _SEED_BITS if sampled.ids else request.seed
            left = request.max_tokens - len(sampled.ids)
            rest = request._replace(prompt=request.prompt + sampled.ids, seed=seed, max_tokens=left)

    async def _start(self, request: GenerationRequest) -> tuple[asyncio.Future[Generation], int, int]:
        """Start a request as soon as one may run. Also return the version, and the interruptions so far."""
        while True:
            await self._gate.passed()
            async with self._lock:
                if not self._gate.is_open:
                    continue
                if not self._has_cache:
                    await self._backend.wake_cache()
                    self._has_cache = True
                self._running.add(running := asyncio.ensure_future(self._backend.complete(request)))
                running.add_done_callback(self._running.discard)
                return running, self._version, self._interruptions

    @asynccontextmanager
    async def _idle(self) -> AsyncIterator[None]:
        """Run the body while no request does. Those under way are aborted, and new ones wait."""
        async with self._lock:
            self._interruptions += 1
            while running := set(self._running):
                await self._backend.abort_all()
                await asyncio.wait(running, timeout=_ABORT_PERIOD_S)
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
    return {name: tensor for name, tensor in bucket.items() if not is_critic(name)}


def _requests(
    obs: Columns, keys: Tensor, temperature: float, truncation: Truncation, max_tokens: int
) -> Iterator[GenerationRequest]:
    prompts = obs.get("bare_prompt", obs["prompt"])
    assert isinstance(prompts, Ragged)
    for prompt, images, seed in zip(
        prompts.tuples(), _images(obs, len(keys)), (keys & _SEED_BITS).tolist(), strict=True
    ):
        yield GenerationRequest(list(prompt), images, seed, temperature, truncation, max_tokens)


def _images(obs: Columns, count: int) -> list[list[Any]]:
    if "images" not in obs:
        return [[] for _ in range(count)]
    from triga_reasoning.model.images import unpack

    column = obs["images"]
    return [unpack(row) for row in column.values.split(column.lengths.tolist())]
