"""Attention for the architectures that share prompts, and the caches that it fills while they decode."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from triga_reasoning.model.tree import TreeMask

NAME = "triga"
"""With no function for its masks, transformers builds none, and so never reads a tensor to choose one."""

_SPARE = 64


class Cache:
    """Each layer's keys and values, [rows, heads, tokens, size], with room to spare: a new token copies no others."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[int, list[Tensor]] = {}

    def extend(self, layer: int, *new: Tensor) -> list[Tensor]:
        """Append keys and values after a layer's first `length`, and return all that the layer then has."""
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


class FixedCache(NamedTuple):
    """One layer's part of the tuned path's cache. It is given to the layer in place of a mask."""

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
    if (cache := options.pop("triga_cache", None)) is not None:
        # Under autocast, rotary embeddings widen the keys to float32.
        key, value = cache.extend(module.layer_idx, key.to(value.dtype), value)
    if cache is None or query.shape[2] > 1:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return _attend_one_token(query, key, value, mask, scale).transpose(1, 2), None


AttentionInterface.register(NAME, _attend)
