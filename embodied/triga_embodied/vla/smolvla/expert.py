"""SmolVLA's action expert: a narrow Llama, each of whose layers attends to the same layer of the prefix."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from triga_embodied.vla.nn.decoder import AttentionOptions, KVCache, Layer, Norm, rotary_embedding
from triga_embodied.vla.nn.linear import Linear
from triga_embodied.vla.sizes import DecoderSizes
from triga_embodied.vla.smolvla.sizes import SmolVLASizes


class CrossAttentionLayer(Layer):
    """A layer of SmolVLA's action expert that reads the prefix.

    It attends to the prefix alone, whose keys and values first go through projections of its own.
    """

    def __init__(self, size: DecoderSizes) -> None:
        super().__init__(size, "llama")
        features = size.kv_heads * size.head_dim
        self.self_attn.k_proj = Linear(features, features, bias=False)
        self.self_attn.v_proj = Linear(features, features, bias=False)

    def forward(
        self, x: Tensor, options: AttentionOptions, past: Tensor | None, condition: Tensor | None
    ) -> tuple[Tensor, None]:
        assert past is not None
        prefix_keys, prefix_values = past.unbind(2)
        keys = self.self_attn.k_proj(prefix_keys.flatten(2)).view_as(prefix_keys)
        values = self.self_attn.v_proj(prefix_values.flatten(2)).view_as(prefix_values)
        normed, _ = self.input_layernorm(x, None)
        return self.attend_and_mix(x, normed, keys, values, options), None


class ActionExpert(nn.Module):
    """SmolVLA's action expert, a narrow Llama.

    In its self-attention layers, an action attends to the prefix and to the actions up to itself.

    After a prefix of 140 tokens, the actions are at positions 140, 141 and so on in those layers. In the
    cross-attention layers they are at 0, 1 and so on.
    """

    def __init__(self, size: SmolVLASizes) -> None:
        super().__init__()
        self._size, self._cross_attention = size.expert, size.cross_attention
        self.layers = nn.ModuleList(
            CrossAttentionLayer(size.expert) if crosses else Layer(size.expert, "llama")
            for crosses in size.cross_attention
        )
        self.norm = Norm(size.expert, "llama")

    def forward(self, x: Tensor, prefix: KVCache) -> Tensor:
        """Turn [decisions, actions, width] tokens into their last states."""
        count, prefix_width = x.shape[1], prefix.layers[0].shape[1]
        positions = torch.arange(count, device=x.device)[None]
        causal = torch.ones(count, count, dtype=torch.bool, device=x.device).tril()
        self_mask = pad(causal, (prefix_width, 0), value=True)[None, None]
        cross_mask = None
        if prefix.valid is not None:
            cross_mask = prefix.valid[:, None, None]
            self_mask = self_mask & pad(cross_mask, (0, count), value=True)
        self_options = AttentionOptions(rotary_embedding(self._size, prefix.lengths + positions), self_mask)
        cross_options = AttentionOptions(rotary_embedding(self._size, positions), cross_mask)

        for layer, crosses, past in zip(self.layers, self._cross_attention, prefix.layers, strict=True):
            x, _ = layer(x, cross_options if crosses else self_options, past, None)
        return self.norm(x, None)[0]
