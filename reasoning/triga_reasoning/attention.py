"""Attention for the architectures that share prompts, and the cache that it fills while they decode."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

NAME = "triga"
"""With no function for its masks, transformers builds none, and so never reads a tensor to choose one."""

_SPARE = 64


class Cache:
    """Each layer's keys and values, [rows, heads, tokens, size], with room to spare: a new token copies no others."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[int, list[Tensor]] = {}

    def extend(self, layer: int, *new: Tensor) -> list[Tensor]:
        """All of a layer's, with these after the first `length`."""
        end, held = self.length + new[0].shape[2], self._layers.get(layer) or [part[:, :, :0] for part in new]
        if end > held[0].shape[2]:
            held = self._layers[layer] = [pad(part, (0, 0, 0, end + _SPARE - part.shape[2])) for part in held]
        for part, addition in zip(held, new, strict=True):
            part[:, :, self.length : end] = addition
        return [part[:, :, :end] for part in held]

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep these rows. The name is that of transformers' caches."""
        for held in self._layers.values():
            held[:] = (part[rows] for part in held)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if (cache := options.pop("triga_cache", None)) is not None:
        # Under autocast, rotary embeddings widen the keys to float32.
        key, value = cache.extend(module.layer_idx, key.to(value.dtype), value)
    if cache is None or query.shape[2] > 1:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    # The queries that share a key head stand in for tokens, so the keys are not copied for each.
    folded = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    mixed = scaled_dot_product_attention(folded, key, value, mask, scale=options.get("scaling"))
    return torch.reshape(mixed, (len(query), 1, query.shape[1], -1)), None


AttentionInterface.register(NAME, _attend)
