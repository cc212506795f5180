"""vLLM, through `AsyncLLM` and its weight-transfer interface."""

import itertools
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Self, get_args

from ray import cloudpickle
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import WeightTransferConfig
from vllm.config.lora import MaxLoRARanks
from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from triga import UserError
from triga.device import ipc_handle
from triga.weights import Bucket, pack
from triga_envs.errors import RunError
from triga_reasoning.config.engines import VLLMConfig
from triga_reasoning.engines import vllm_worker
from triga_reasoning.engines.batching import Generation, GenerationRequest
from triga_reasoning.engines.model import Model


class VLLM:
    """The back end that calls vLLM's `AsyncLLM`."""

    def __init__(self, config: VLLMConfig, model: Model, *, sleeps: bool) -> None:
        self._config, self._model, self._numbers = config, model, itertools.count(1)
        self._adapter: Any = None
        self._arguments = {
            "model": model.folder,
            "tokenizer": model.tokenizer,
            "skip_tokenizer_init": not model.needs_tokenizer,
            "mm_processor_kwargs": model.image_options or None,
            "trust_remote_code": model.policy.trust_remote_code,
            "dtype": model.dtype,
            "max_model_len": model.max_tokens,
            "generation_config": "vllm",  # and not the model's, whose top-k or penalties would bias the gradient
            "logprobs_mode": "processed_logprobs",  # after the temperature
            "enable_prefix_caching": True,
            "enable_sleep_mode": sleeps,
            "disable_log_stats": True,
            "distributed_executor_backend": "mp" if config.tensor_parallel > 1 else "uni",  # Ray's GPUs are Triga's
            "worker_extension_cls": f"{vllm_worker.__name__}.{vllm_worker.Extension.__name__}",
            "weight_transfer_config": WeightTransferConfig(backend=vllm_worker.BACKEND),
        }
        if rank := model.policy.lora_rank:
            ranks = get_args(MaxLoRARanks)
            if rank > max(ranks):
                raise UserError(f"policy.lora_rank={rank} is more than the {max(ranks)} that engine=vllm takes.")
            self._arguments |= {"enable_lora": True, "max_lora_rank": min(size for size in ranks if size >= rank)}

    async def __aenter__(self) -> Self:
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # this process has threads, which a fork would lose
        self._config.check_kwargs(AsyncEngineArgs.__dataclass_fields__)
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**self._arguments | self._config.arguments()))
        await self._llm.collective_rpc("end_with", args=(os.getpid(),))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._llm.shutdown()

    async def complete(self, request: GenerationRequest) -> Generation:
        sampling = SamplingParams(
            temperature=request.temperature,
            top_p=request.truncation.top_p,
            top_k=request.truncation.top_k or 0,
            seed=request.seed,
            max_tokens=request.max_tokens,
            stop_token_ids=self._model.stop_ids,
            stop=self._model.stop_strings.strings,
            skip_special_tokens=False,  # A stop string may be one.
            spaces_between_special_tokens=False,
            ignore_eos=True,  # only `stop_ids` count
            logprobs=0,
            detokenize=bool(self._model.stop_strings),
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt: dict[str, Any] = {"prompt_token_ids": request.prompt}
        if request.images:
            prompt["multi_modal_data"] = {"image": request.images}
        (rendered,) = await self._llm.renderer.render_cmpl_async([prompt])
        results = self._llm.generate(rendered, sampling, str(next(self._numbers)), lora_request=self._adapter)
        (output,) = [result async for result in results][-1].outputs
        if output.finish_reason not in ("stop", "length", "abort"):
            raise RunError(f"vLLM gave up a request: {output.finish_reason}.")
        chosen = zip(output.token_ids, output.logprobs or (), strict=True)
        logprobs = [candidates[token].logprob for token, candidates in chosen]
        return Generation(output.token_ids, logprobs, was_aborted=output.finish_reason == "abort")

    async def abort_all(self) -> None:
        await self._llm.abort(list(self._llm.output_processor.request_states), internal=True)

    async def load_weights(self, buckets: AsyncIterator[Bucket]) -> None:
        await self._llm.start_weight_update()
        async for bucket in buckets:
            layout, packed = pack(bucket)
            bucket.clear()
            ipc_handles = [
                {"handle": cloudpickle.dumps((layout, ipc_handle(packed)))} for _ in range(self._config.tensor_parallel)
            ]
            await self._llm.update_weights(WeightTransferUpdateRequest(ipc_handles))
        await self._llm.finish_weight_update()

    async def load_adapter(self, folder: Path) -> None:
        if self._adapter:
            await self._llm.remove_lora(self._adapter.lora_int_id)
        number = next(self._numbers)
        self._adapter = LoRARequest(str(number), number, str(folder))
        await self._llm.add_lora(self._adapter)

    async def clear_cache(self) -> None:
        if not await self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RunError("vLLM kept its prefix cache, which the new weights have made stale.")
        await self._llm.reset_encoder_cache()

    async def sleep(self) -> None:
        await self._llm.sleep(level=1)

    async def wake_weights(self) -> None:
        await self._llm.wake_up(["weights"])

    async def wake_cache(self) -> None:
        await self._llm.wake_up()
