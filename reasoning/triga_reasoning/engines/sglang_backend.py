"""SGLang, through its `Engine`."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.server_args import ServerArgs

from triga.weights import Bucket
from triga_envs.errors import RunError
from triga_reasoning.config.engines import SGLangConfig
from triga_reasoning.engines.batching import Generation, GenerationRequest
from triga_reasoning.engines.model import Model

_RESERVED = 8
"""The number of tokens of its context that SGLang keeps back from every request."""


class SGLang:
    """The back end that calls SGLang's `Engine`.

    Most of `Engine`'s methods block, and run its event loop themselves. So it lives in a thread of its own.
    """

    def __init__(self, config: SGLangConfig, model: Model, *, sleeps: bool) -> None:
        self._config, self._model, self._numbers = config, model, itertools.count(1)
        self._adapter: str | None = None
        self._thread = ThreadPoolExecutor(1, "sglang")
        self._arguments = {
            "model_path": model.folder,
            "tokenizer_path": model.tokenizer,
            "skip_tokenizer_init": not model.needs_tokenizer,
            "mm_process_config": {"image": model.image_options} if model.image_options else None,
            "trust_remote_code": model.policy.trust_remote_code,
            "device": model.compute.device.type,
            "dtype": model.dtype,
            "context_length": model.max_tokens + _RESERVED,
            "sampling_defaults": "openai",  # and not the model's, whose top-k or penalties would bias the gradient
            "grammar_backend": "none",
            "enable_memory_saver": sleeps,
            "enable_weights_cpu_backup": sleeps,
            "sleep_on_idle": True,  # or it spins on a core while the trainer works
        }
        if rank := model.policy.lora_rank:
            self._arguments |= {
                "enable_lora": True,
                "max_lora_rank": rank,
                "lora_target_modules": ["all"],
                "max_loras_per_batch": 1,
            }

    async def __aenter__(self) -> Self:
        os.environ["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"  # by `_RESERVED`, which no request uses
        os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "0"  # but those after the temperature
        # Its ranks meet in a file, for torch's server listens on every interface and makes DNS queries.
        self._scratch = TemporaryDirectory(prefix="triga_sglang_", dir=os.environ.get("TRIGA_SCRATCH"))
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self._scratch.name}/store"
        self._config.check_kwargs(ServerArgs.__struct_fields__)
        self._engine = await self._call(Engine, **self._arguments | self._config.arguments())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._call(self._engine.shutdown)
        self._scratch.cleanup()

    async def complete(self, request: GenerationRequest) -> Generation:
        sampling = {
            "temperature": request.temperature,
            "top_p": request.truncation.top_p,
            "top_k": request.truncation.top_k or -1,
            "sampling_seed": request.seed,
            "max_new_tokens": request.max_tokens,
            "stop_token_ids": self._model.stop_ids,
            "stop": self._model.stop_strings.strings or None,
        }
        generating = self._engine.async_generate(
            input_ids=request.prompt,
            image_data=request.images or None,
            sampling_params=sampling,
            return_logprob=True,
            lora_path=self._adapter,
        )
        # It joins whatever the loop is running already, and has the thread keep the loop going until it is done.
        loop = self._engine.loop
        future = asyncio.run_coroutine_threadsafe(generating, loop)
        self._thread.submit(lambda: loop.run_until_complete(asyncio.wrap_future(future, loop=loop)))
        report = (await asyncio.wrap_future(future))["meta_info"]
        reason = report["finish_reason"]
        if reason["type"] not in ("stop", "length", "abort"):
            raise RunError(f"SGLang gave up a request: {reason}.")
        tokens = report.get("output_token_logprobs") or []
        ids, logprobs = [token for _, token, _ in tokens], [logprob for logprob, _, _ in tokens]
        return Generation(ids, logprobs, was_aborted=reason["type"] == "abort")

    async def abort_all(self) -> None:
        """Abort in the engine's loop, which runs for as long as any request does."""
        aborted: Future[None] = Future()

        def abort() -> None:
            self._engine.tokenizer_manager.abort_request(abort_all=True)
            aborted.set_result(None)

        self._engine.loop.call_soon_threadsafe(abort)
        # It must not be left for a later run of the loop, where it would abort other requests.
        self._thread.submit(lambda: self._engine.loop.run_until_complete(asyncio.sleep(0)))
        await asyncio.wrap_future(aborted)

    async def load_weights(self, buckets: AsyncIterator[Bucket]) -> None:
        await self._call(self._engine.begin_weight_update)
        async for bucket in buckets:
            await self._call(self._engine.update_weights_from_tensor, list(bucket.items()), flush_cache=False)
        await self._call(self._engine.end_weight_update)

    async def load_adapter(self, folder: Path) -> None:
        if self._adapter:
            await self._call(self._engine.unload_lora_adapter, self._adapter)
        self._adapter = str(next(self._numbers))
        await self._call(self._engine.load_lora_adapter, self._adapter, str(folder))

    async def clear_cache(self) -> None:
        """Empty the prefix cache.

        SGLang refuses until it is idle, which may be a step after its last answer: it starts each step ahead.
        """
        for _ in range(100):
            if await self._call(lambda: self._engine.flush_cache().success):
                return
            await asyncio.sleep(0.1)
        raise RunError("SGLang is still busy, with no request left, and will not clear its prefix cache.")

    async def sleep(self) -> None:
        await self.clear_cache()
        await self._call(self._engine.release_memory_occupation)

    async def wake_weights(self) -> None:
        await self._call(self._engine.resume_memory_occupation, ["weights"])

    async def wake_cache(self) -> None:
        await self._call(self._engine.resume_memory_occupation)

    async def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a blocking method in the engine's thread, and raise if it fails.

        SGLang reports a failure in what it returns: an object with `success`, or a pair that starts with it.
        """
        result = await asyncio.wrap_future(self._thread.submit(partial(method, *arguments, **options)))
        if not (result[0] if isinstance(result, tuple) else getattr(result, "success", True)):
            raise RunError(f"SGLang's {method.__name__} failed: {result}")
        return result
