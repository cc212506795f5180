"""Megatron's settings, and which models and parallel sizes go together. Nothing here imports torch."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from triga import UserError
from triga.config import Config, TrainerConfig
from triga.config.schema import Count
from triga_envs.errors import counted, pip_install
from triga_reasoning.config.model_config import UNREADABLE, count_experts, read_model_config

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")


def refusal(what: str) -> str:
    return f"trainer=megatron does not take {what}. Use trainer=fsdp."


@dataclass
class MegatronConfig(TrainerConfig):
    """The settings of `trainer=megatron`.

    The ranks that these sizes leave over are replicas, which share the optimiser's state among them.
    """

    name: str = "megatron"
    tensor_parallel: Count = 1
    """The number of ranks that share each layer's matrices. Between the matrices, they share the sequence."""
    pipeline_parallel: Count = 1
    """The number of pipeline stages, each with a near-equal run of layers."""
    context_parallel: Count = 1
    """The number of ranks that share each sequence."""
    expert_parallel: Count = 1
    """The number of a stage's ranks that share a mixture's experts. They are the same ranks as the other sizes use, and
    not further ones."""
    offload_optimizer: bool = False
    """Whether Adam's moments stay in host memory, with each tensor's on the GPU only while it is updated."""
    transformer_engine: bool = True
    """Whether Transformer Engine's linear layers and grouped experts are used. If it is not installed, slower ones are
    used, with a warning."""

    builder = "triga_reasoning.builders:MegatronBuilder"
    parallel_keys = ("tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel")

    @property
    def standalone(self) -> bool:
        return True

    @property
    def replica_ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.context_parallel

    def require(self) -> None:
        if not find_spec("megatron") or not find_spec("megatron.core"):
            raise UserError(
                f"trainer=megatron is not installed: {pip_install(sys.executable, 'megatron-core==0.16.1')}."
            )

    def worker_variables(self, role: str) -> dict[str, str]:
        """Return the variable that Megatron's ranks need.

        Megatron overlaps communication with arithmetic only if a GPU runs kernels in the order of their launch.
        """
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if role == "trainer" else {}

    def validate(self, config: Config) -> Iterator[str]:
        unsupported = {
            f"policy={config.policy.name}": config.policy.name != "causal_lm",
            "policy.lora_rank": getattr(config.policy, "lora_rank", 0),
            f"a critic, which algorithm={config.algorithm.name} needs": config.algorithm.critic,
            "warmup.episodes": config.warmup.episodes,
            "trainer.precision=float16": self.precision == "float16",
        }
        yield from (refusal(what) for what, asked in unsupported.items() if asked)
        if config.policy.name == "causal_lm":
            with suppress(*UNREADABLE):  # `triga plan` fetches it, as does the trainer
                yield from self.validate_model(read_model_config(config.policy.path, fetch=False))  # type: ignore[attr-defined]

    def validate_model(self, model: Mapping[str, Any]) -> Iterator[str]:
        """Yield each reason why a model, given as its config.json, cannot be trained in this layout."""
        if model.get("model_type") not in ARCHITECTURES:
            yield refusal(f"the architecture {model.get('model_type')}, only {', '.join(ARCHITECTURES)}")
            return
        yield from (refusal(f"a model with {key}={model[key]}") for key in _unsupported(model))
        tensor, heads, experts = self.tensor_parallel, model["num_attention_heads"], count_experts(model)
        groups, layers = model.get("num_key_value_heads") or heads, model["num_hidden_layers"]
        widths = [model["intermediate_size"], model.get("n_shared_experts", 0) * model.get("moe_intermediate_size", 0)]
        if heads % (tensor * self.context_parallel):
            yield (
                f"trainer.tensor_parallel={tensor} x trainer.context_parallel={self.context_parallel} does not divide "
                f"the model's {heads} attention heads."
            )
        elif groups % tensor and tensor % groups:
            yield f"trainer.tensor_parallel={tensor} must divide the model's {groups} key heads, or be a multiple."
        yield from (
            f"trainer.tensor_parallel={tensor} does not divide an MLP of width {n}." for n in widths if n % tensor
        )
        if self.pipeline_parallel > layers:
            yield f"trainer.pipeline_parallel={self.pipeline_parallel} is more than the model's {layers} layers."
        if (experts or 1) % self.expert_parallel:
            has = f"does not divide the model's {experts} experts" if experts else "needs a mixture of experts"
            yield f"trainer.expert_parallel={self.expert_parallel} {has}."

    def validate_ranks(self, ranks: int) -> Iterator[str]:
        for keys in (self.parallel_keys[:3], ("pipeline_parallel", "expert_parallel")):
            sizes = {key: size for key in keys if (size := getattr(self, key)) > 1}
            if ranks % math.prod(sizes.values()):
                product = " x ".join(f"trainer.{key}={size}" for key, size in sizes.items())
                yield f"{product} does not divide the trainer's {counted(ranks, 'rank')}. See placement.trainer."

    def layout(self, ranks: int) -> str:
        sizes = f"{self.tensor_parallel} tensor x {self.pipeline_parallel} pipeline x {self.context_parallel} context"
        experts = f", and its experts in {self.expert_parallel}" if self.expert_parallel > 1 else ""
        return f"{sizes} x {ranks // self.replica_ranks} data parallel{experts}"


def _unsupported(model: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys for which Megatron would compute something else than transformers does."""
    usual = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}
    if model["model_type"] == "deepseek_v3":
        chosen, groups = model.get("num_experts_per_tok", 8), model.get("topk_group", 4)
        usual |= {"rope_interleave": True, "norm_topk_prob": chosen > 1}
        if model.get("n_group") != groups:  # Megatron rates a group by as many experts as it gives; DeepSeek by two
            usual["num_experts_per_tok"] = 2 * groups
    yield from (key for key, value in usual.items() if model.get(key, value) != value)
