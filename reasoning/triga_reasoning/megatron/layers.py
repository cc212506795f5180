"""The parts that go into Megatron's layers in place of its own, which need Transformer Engine to run in parallel."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn


class AttentionInputs(NamedTuple):
    """What attention needs of a whole micro-batch. Megatron hands it down in place of the mask."""

    cos: Tensor
    """[width, rows, 1, rotated dimensions], from the model's own rotary embedding in transformers."""
    sin: Tensor
    mask: Tensor | None


class Attention(nn.Module):
    """Rotary positions and torch's fused attention, over rows in which a group's prompt stands once.

    Under context parallelism, ranks trade their parts of the sequence for parts of the heads, as in DeepSpeed-Ulysses.
    """

    scale: float

    def __init__(self, *, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._group = pg_collection.cp

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_inputs: AttentionInputs, **_: Any) -> Tensor:
        """Attend.

        Queries, keys and values are each [width, rows, heads, size], and the result is [width, rows, heads x size].
        """
        key, value = (part.repeat_interleave(query.shape[2] // part.shape[2], 2) for part in (key, value))
        query, key, value = (self._trade(part, split=2, join=0) for part in (query, key, value))
        query, key, value = (
            part.permute(1, 2, 0, 3)
            for part in (_rotate(query, attention_inputs), _rotate(key, attention_inputs), value)
        )
        mixed = F.scaled_dot_product_attention(
            query, key, value, attention_inputs.mask, 0.0, attention_inputs.mask is None, scale=self.scale
        )
        return self._trade(mixed.permute(2, 0, 1, 3), split=0, join=2).flatten(2)

    def _trade(self, tensor: Tensor, *, split: int, join: int) -> Tensor:
        if self._group.size() == 1:
            return tensor
        sent = torch.stack(tensor.chunk(self._group.size(), split))
        return torch.cat(tensor_parallel.all_to_all(self._group, sent).unbind(), join)


def _rotate(heads: Tensor, attention_inputs: AttentionInputs) -> Tensor:
    """Apply rotary positions. Latent attention rotates only the last of a head's dimensions."""
    still, turning = heads.split([heads.shape[3] - attention_inputs.cos.shape[3], attention_inputs.cos.shape[3]], 3)
    first, second = turning.chunk(2, 3)
    turned = turning * attention_inputs.cos + torch.cat([-second, first], 3) * attention_inputs.sin
    return torch.cat([still, turned], 3) if still.numel() else turned


def _replicated(config: Any, *shape: int) -> nn.Parameter:
    """Make a parameter that every tensor-parallel rank holds whole.

    Each tensor-parallel rank applies it to its part of the sequence, so Megatron must add up their gradients.
    """
    weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
    weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return weight


class MegatronNorm(nn.Module):
    """RMSNorm, in the form that Megatron's layers build."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = _replicated(config, hidden_size), eps

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden, self.weight.shape, self.weight, self.eps)


class WholeLinear(nn.Module):
    """A linear layer that every tensor-parallel rank holds whole.

    Latent attention's first projections. Split by columns, their rotary part would lose other ranks' gradients.
    """

    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _replicated(config, outputs, inputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return F.linear(hidden, self.weight), None
