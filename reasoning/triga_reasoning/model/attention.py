"""Attention for the architectures that share prompts, and the cache that it fills while they decode."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from triga_reasoning.model.tree import TreeMask

NAME = "triga"
"""With no function for its masks, transformers builds none, and so never reads a tensor to choose one."""


class FixedCache(NamedTuple):
    """One layer's part of the decoder's cache. It is given to the layer in place of a mask."""

    keys: Tensor
    """The cached keys, as [sequences, heads, cache length, size]. The values have the same shape."""
    values: Tensor
    sequences: Tensor
    """[new tokens]: the sequence that each is written into."""
    positions: Tensor
    """[new tokens]: each one's place in the sequence that it is written into."""
    mask: TreeMask | Tensor
    """A row of prompts attends to itself. Single tokens attend to the cache, under [sequences, 1, 1, cache length]."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        for cache, new in ((self.keys, key), (self.values, value)):
            cache[self.sequences, :, self.positions] = new.transpose(1, 2).flatten(0, 1).to(cache.dtype)
        if isinstance(self.mask, TreeMask):
            return self.mask.attend(query, key, value, scale)
        return _attend_one_token(query, self.keys, self.values, self.mask, scale)


def _attend_one_token(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attend from one new token in each sequence.

    The queries that share a key head stand in for tokens, so the keys are not copied for each.
    """
    rows, heads, _, size = query.shape
    folded = query.reshape(rows, key.shape[1], -1, size)
    return scaled_dot_product_attention(folded, key, value, mask, scale=scale).reshape(rows, heads, 1, -1)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | TreeMask | FixedCache | None,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = options.get("scaling")
    if isinstance(mask, TreeMask | FixedCache):
        return mask.attend(query.to(value.dtype), key.to(value.dtype), value, scale).transpose(1, 2), None
    return sdpa_attention_forward(module, query, key, value, mask, **options)


AttentionInterface.register(NAME, _attend)
