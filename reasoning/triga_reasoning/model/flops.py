"""The arithmetic that training a language model needs, for `perf/mfu`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triga.capabilities import ModelFlops, SharedPrefixes, flops_per_token


def count(
    model: Any, blocks: Sequence[nn.Module], prompts: SharedPrefixes, completion_lengths: Tensor, continues: Tensor
) -> ModelFlops:
    """Count the arithmetic of scoring some completions.

    The decisions that have the same prompt share its cost, and one that `continues` another costs only what it adds.
    A vision tower is not counted.
    """
    settings = model.config.get_text_config()
    weights = [weight for block in blocks for weight in block.parameters()]
    per_token: float = flops_per_token((weight for weight in weights if weight.dim() == 2), backward=True)
    for experts in (weight for weight in weights if weight.dim() == 3):
        active_share = getattr(settings, "num_experts_per_tok", len(experts)) / len(experts)
        per_token += active_share * flops_per_token([experts], backward=True)
    per_logit_row = flops_per_token([model.get_output_embeddings().weight], backward=True)
    heads = getattr(settings, "num_attention_heads", 0)
    attention_width = heads and heads * (getattr(settings, "head_dim", None) or settings.hidden_size // heads)
    per_query_and_key = 12 * attention_width * len(blocks)

    prompt, fed = prompts.lengths.double(), completion_lengths.double() - 1
    sharing = torch.where(continues, 1, prompts.ids.bincount()[prompts.ids])
    already_read = torch.where(continues, (prompt + fed).roll(1), 0)
    tokens = (prompt - already_read) / sharing + fed
    pairs = (prompt.square() - already_read.square()) / 2 / sharing + fed * (prompt + fed / 2)
    update = per_token * tokens + per_query_and_key * pairs + per_logit_row * completion_lengths
    return ModelFlops(update, torch.zeros_like(update))
