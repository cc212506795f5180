"""Megatron's gradient buffers and distributed optimiser, around an AdamW whose state can be read by parameter."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from torch import Tensor
from torch.optim.adamw import adamw

from triga.config import OptimConfig

MOMENTS = ("exp_avg", "exp_avg_sq")
"""The names of Adam's two moments, as torch and the checkpoints have them."""


class _AdamW(torch.optim.Optimizer):
    """torch's fused step, with moments that exist from the start and may lie on another device."""

    def __init__(self, shards: Sequence[Tensor], config: OptimConfig, *, offload: bool) -> None:
        super().__init__([{"params": shards}], {})
        self._config, self.lr, self.steps = config, config.lr, 0
        for shard in shards:
            # Not pinned, which would round each one's memory up to a power of two.
            self.state[shard] = {field: torch.zeros_like(shard, device="cpu" if offload else None) for field in MOMENTS}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        config = self._config
        for shard, state in self.state.items():
            first, second = (state[field].to(shard.device) for field in MOMENTS)
            steps = [torch.full((), float(self.steps), device=shard.device)]
            rates = {"lr": self.lr, "beta1": config.beta1, "beta2": config.beta2, "weight_decay": config.weight_decay}
            flags = {"fused": True, "amsgrad": False, "maximize": False, "eps": config.eps}
            adamw([shard], [shard.grad], [first], [second], [], steps, **rates, **flags)  # type: ignore[arg-type, list-item]
            for field, value in zip(MOMENTS, (first, second), strict=True):
                state[field].copy_(value)


class MegatronOptimizer:
    """Megatron's distributed optimiser, around an AdamW whose state Triga can read and restore.

    Each replica updates one range of the parameters, in float32, and the replicas then exchange them.
    """

    def __init__(self, model: Any, config: OptimConfig, *, offload: bool) -> None:
        settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self._buffers, self._lr, self.steps = DistributedDataParallel(model.config, settings, model), config.lr, 0
        self._max_norm = config.max_grad_norm
        precision = {"bf16": model.config.bf16, "params_dtype": model.config.params_dtype}
        options = OptimizerConfig(lr=0.0, clip_grad=config.max_grad_norm, use_distributed_optimizer=True, **precision)
        with torch.no_grad():
            self._chain = get_megatron_optimizer(options, [self._buffers], {}, use_gloo_process_groups=False)
        self._parts = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]
        self._ranges: dict[Tensor, tuple[slice, dict[str, Tensor]]] = {}
        for part in self._parts:
            part.optimizer = _AdamW(part.get_parameters(), config, offload=offload)
            parameters = chain(*part.model_fp32_groups, *part.model_float16_groups)
            shards = chain(*part.shard_fp32_groups, *part.shard_fp32_from_float16_groups)
            for parameter, shard in zip(parameters, shards, strict=True):
                span = part._get_model_param_range_map(parameter)["param"]
                self._ranges[parameter] = slice(span.start, span.end), {"value": shard, **part.optimizer.state[shard]}

    @torch.no_grad()
    def step(self, scale: float) -> Tensor:
        finalize_model_grads([self._buffers])
        for part in self._parts:
            part.optimizer.lr, part.optimizer.steps = self._lr * scale, self.steps
        # These are the parts of the chain's own `step`, which would also apply a gradient that is not finite.
        self._chain.prepare_grads()
        norm = float(self._chain.get_grad_norm())
        if math.isfinite(norm):
            for shards in filter(None, (part.get_parameters() for part in self._parts)):
                clip_grad_by_total_norm_fp32(shards, self._max_norm, norm)
            self._chain.step_with_ready_grads()
            self.steps += 1
        self.clear()
        return torch.tensor(norm)

    def clear(self) -> None:
        self._buffers.zero_grad_buffer()
        self._chain.zero_grad()

    def drop_gradients(self) -> None:
        self._buffers.offload_grad_buffers(synchronize=False, empty_cache=False)

    def hold_gradients(self) -> None:
        self._buffers.restore_grad_buffers(synchronize=False)

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for _, fields in self._ranges.values() for tensor in fields.values())

    @torch.no_grad()
    def put(self, parameter: Tensor, field: str, value: Tensor) -> None:
        """Keep this rank's range of a parameter's `value` in float32, or of a moment."""
        if parameter in self._ranges:
            span, fields = self._ranges[parameter]
            fields[field].copy_(value.flatten()[span])

    @torch.no_grad()
    def get(self, parameter: Tensor, field: str) -> Tensor:
        """Gather a parameter's optimiser state whole, as the inverse of `put`. Every replica must call it."""
        whole = torch.zeros_like(parameter, dtype=torch.float32)
        if parameter in self._ranges:
            span, fields = self._ranges[parameter]
            whole.view(-1)[span] = fields[field].to(whole.device)
        dist.all_reduce(whole, group=replicas(expert=not parameter.allreduce))  # type: ignore[attr-defined]
        return whole


def replicas(*, expert: bool) -> Any:
    """Return the group of ranks that hold the same parameters as this one."""
    if expert:
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group(with_context_parallel=True)
