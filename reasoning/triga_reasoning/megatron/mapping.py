"""Which of Megatron's tensors holds which of transformers'. One table serves both directions."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from triga import UserError
from triga_reasoning.config.megatron import refusal
from triga_reasoning.megatron.architecture import stages

Split = Literal["whole", "rows", "columns", "heads", "experts"]
"""Ranks share a tensor's rows or columns; its rows, with each key head after its queries; or its experts."""

_OUTER: dict[str, tuple[str, Split]] = {
    "embedding.word_embeddings.weight": ("model.embed_tokens.weight", "rows"),
    "decoder.final_layernorm.weight": ("model.norm.weight", "whole"),
    "output_layer.weight": ("lm_head.weight", "rows"),
}
_LAYER: dict[str, tuple[str, Split]] = {
    "input_layernorm.weight": ("input_layernorm.weight", "whole"),
    "self_attention.linear_qkv.weight": ("self_attn.{q,k,v}_proj.weight", "heads"),
    "self_attention.linear_qkv.bias": ("self_attn.{q,k,v}_proj.bias", "heads"),
    "self_attention.q_layernorm.weight": ("self_attn.q_norm.weight", "whole"),
    "self_attention.k_layernorm.weight": ("self_attn.k_norm.weight", "whole"),
    "self_attention.linear_proj.weight": ("self_attn.o_proj.weight", "columns"),
    "pre_mlp_layernorm.weight": ("post_attention_layernorm.weight", "whole"),
    "mlp.linear_fc1.weight": ("mlp.{gate,up}_proj.weight", "rows"),
    "mlp.linear_fc2.weight": ("mlp.down_proj.weight", "columns"),
    "mlp.router.weight": ("mlp.gate.weight", "whole"),
    "mlp.router.expert_bias": ("mlp.gate.e_score_correction_bias", "whole"),
    "mlp.experts.linear_fc1": ("mlp.experts.gate_up_proj", "experts"),
    "mlp.experts.linear_fc2": ("mlp.experts.down_proj", "experts"),
    "mlp.shared_experts.linear_fc1.weight": ("mlp.shared_experts.{gate,up}_proj.weight", "rows"),
    "mlp.shared_experts.linear_fc2.weight": ("mlp.shared_experts.down_proj.weight", "columns"),
}
_LATENT: dict[str, tuple[str, Split]] = {
    "self_attention.linear_q_proj.weight": ("self_attn.q_proj.weight", "rows"),
    "self_attention.linear_q_down_proj.weight": ("self_attn.q_a_proj.weight", "whole"),
    "self_attention.q_layernorm.weight": ("self_attn.q_a_layernorm.weight", "whole"),
    "self_attention.linear_q_up_proj.weight": ("self_attn.q_b_proj.weight", "rows"),
    "self_attention.linear_kv_down_proj.weight": ("self_attn.kv_a_proj_with_mqa.weight", "whole"),
    "self_attention.kv_layernorm.weight": ("self_attn.kv_a_layernorm.weight", "whole"),
    "self_attention.linear_kv_up_proj.weight": ("self_attn.kv_b_proj.weight", "rows"),
}

Reader = Callable[[str, int | None], Tensor]
"""Gives a tensor by its name in transformers; or with a number, only that expert's."""


@dataclass(frozen=True)
class TensorMapping:
    """One of Megatron's tensors, or one for each expert, and those of transformers that it holds."""

    name: str
    stage: int
    shapes: dict[str, torch.Size]
    """The shapes of transformers' tensors, by their names there."""
    split: Split
    blocks: int
    """Several tensors are each cut into this many blocks of rows, which then take turns."""
    copy: bool = False
    """Whether this is a tied output layer, on another stage than the embedding that it copies."""

    @property
    def group(self) -> Any:
        if self.split == "experts":
            return parallel_state.get_expert_model_parallel_group()
        return parallel_state.get_tensor_model_parallel_group()

    def held(self, model: Any) -> list[Tensor]:
        """Return this rank's Megatron tensors for this mapping: one, or one for each local expert."""
        owner, _, leaf = self.name.rpartition(".")
        module = model.get_submodule(owner)
        if self.split != "experts":
            return [getattr(module, leaf)]
        if hasattr(module, "local_experts"):
            return [getattr(expert, leaf).weight for expert in module.local_experts]
        return [getattr(getattr(module, leaf), f"weight{number}") for number in range(module.num_local_experts)]

    def cut(self, read: Reader) -> Iterator[Tensor]:
        """Return this rank's values, one for each of `held`."""
        rank, size = self.group.rank(), self.group.size()
        if self.split == "experts":
            ((name, (experts, *_)),) = self.shapes.items()
            yield from (read(name, number) for number in range(experts * rank // size, experts * (rank + 1) // size))
            return
        whole, *others = (read(name, None) for name in self.shapes)
        if others:
            whole = torch.cat([part.unflatten(0, (self.blocks, -1)) for part in (whole, *others)], 1).flatten(0, 1)
        if self.split == "rows" and len(whole) % size:  # a vocabulary
            whole = torch.cat([whole, whole.new_zeros(-len(whole) % size, whole.shape[1])])
        yield whole if self.split == "whole" else whole.chunk(size, int(self.split == "columns"))[rank]

    def join(self, values: Sequence[Tensor], *, all_experts: bool = True) -> dict[str, Tensor]:
        """Put transformers' tensors together again, as the inverse of `cut`. Every rank of the stage must call it."""
        whole = torch.stack(list(values)) if self.split == "experts" else values[0]
        if self.group.size() > 1 and self.split != "whole" and (all_experts or self.split != "experts"):
            parts = whole.new_empty(self.group.size(), *whole.shape)
            dist.all_gather_into_tensor(parts.flatten(0, 1), whole.contiguous(), self.group)
            whole = torch.cat(parts.unbind(), 1) if self.split == "columns" else parts.flatten(0, 1)
        rows = [shape[0] for shape in self.shapes.values()]
        if len(rows) == 1:
            return dict.fromkeys(self.shapes, whole[: rows[0]])
        blocks = whole.unflatten(0, (self.blocks, -1)).split([count // self.blocks for count in rows], 1)
        return {name: part.flatten(0, 1) for name, part in zip(self.shapes, blocks, strict=True)}


def tensor_mappings(
    model: Any, tensors: Mapping[str, Tensor], tensor_parallel: int, pipeline_parallel: int
) -> list[TensorMapping]:
    """Map each Megatron tensor, on every stage, to its tensors in transformers.

    `model` is a transformers config, and `tensors` need only have that model's names and shapes.
    """
    found, last = [], pipeline_parallel - 1

    def add(name: str, stage: int, pattern: str, split: Split, copy: bool = False) -> None:
        before, choices, after = re.split("[{}]", pattern) if "{" in pattern else (pattern, "", "")
        names = [before + choice + after for choice in choices.split(",")]
        if all(source in tensors for source in names):
            blocks = model.num_key_value_heads if split == "heads" else tensor_parallel
            found.append(
                TensorMapping(name, stage, {source: tensors[source].shape for source in names}, split, blocks, copy)
            )

    for name, (source, split) in _OUTER.items():
        add(name, 0 if name.startswith("embedding") else last, source, split)
    if model.tie_word_embeddings and last:
        add("output_layer.weight", last, "model.embed_tokens.weight", "rows", copy=True)
    table = _LAYER | _LATENT if model.model_type == "deepseek_v3" else _LAYER
    for stage, run in enumerate(stages(model.num_hidden_layers, pipeline_parallel)):
        for place, layer in enumerate(run):
            for name, (source, split) in table.items():
                add(f"decoder.layers.{place}.{name}", stage, f"model.layers.{layer}.{source}", split)
    if unknown := tensors.keys() - {name for tensor_mapping in found for name in tensor_mapping.shapes}:
        raise UserError(refusal(f"a model with {min(unknown)}"))
    return found
