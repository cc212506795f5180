"""Llama and Gemma, which differ only in their norms and their activation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, rms_norm, scaled_dot_product_attention, silu

from triga_embodied.vla.linear import Linear, holder
from triga_embodied.vla.sizes import Stack


class Context(NamedTuple):
    """Tokens that later ones attend to."""

    valid: Tensor
    """[rows, tokens]: false at padding."""
    layers: Sequence[Tensor]
    """For each layer, keys and values: [rows, tokens, 2, kv heads, head size]."""


class Norm(nn.Module):
    """RMSNorm, and the gate of the branch that follows it.

    `llama` scales by its weight and `gemma` by one more. `adaptive` takes scale, shift and gate from a condition.
    """

    def __init__(self, size: Stack, kind: str) -> None:
        super().__init__()
        self._eps, self._kind = size.eps, kind
        if kind == "adaptive":
            self.dense = Linear(size.width, 3 * size.width)
        else:
            self.weight = nn.Parameter(torch.empty(size.width))

    def forward(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = rms_norm(x, x.shape[-1:], eps=self._eps)
        if self._kind != "adaptive":
            return x * (self.weight.float() + (self._kind == "gemma")), None
        scale, shift, gate = self.dense(condition).float()[:, None].chunk(3, -1)
        return x * (1 + scale) + shift, gate


class Layer(nn.Module):
    def __init__(self, size: Stack, kind: str) -> None:
        super().__init__()
        self._size, self._llama, width = size, kind == "llama", size.width
        queries, keys = size.heads * size.head_dim, size.kv_heads * size.head_dim
        self.input_layernorm, self.post_attention_layernorm = Norm(size, kind), Norm(size, kind)
        attention = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "o": (queries, width)}
        mlp = {"gate": (width, size.inner), "up": (width, size.inner), "down": (size.inner, width)}
        self.self_attn: Any = holder(**{f"{name}_proj": Linear(*shape, False) for name, shape in attention.items()})
        self.mlp: Any = holder(**{f"{name}_proj": Linear(*shape, False) for name, shape in mlp.items()})

    def forward(
        self, x: Tensor, turns: Tensor, mask: Tensor | None, past: Tensor | None, condition: Tensor | None
    ) -> tuple[Tensor | None, Tensor]:
        """The output, and the keys and values so far. Without a `mask`, only those."""
        size, attention, (normed, gate) = self._size, self.self_attn, self.input_layernorm(x, condition)
        keys, values = (p(normed).unflatten(-1, (size.kv_heads, -1)) for p in (attention.k_proj, attention.v_proj))
        cache = torch.stack([_rotate(keys, turns), values], 2)
        cache = cache if past is None else torch.cat([past, cache], 1)
        if mask is None:
            return None, cache
        queries = _rotate(attention.q_proj(normed).unflatten(-1, (size.heads, -1)), turns).transpose(1, 2)
        # Copied, not expanded: with heads of stride 0, torch 2.13's CUDA kernel can take the wrong row of the mask.
        shared = cache.repeat_interleave(size.heads // size.kv_heads, 3) if size.heads > size.kv_heads else cache
        keys, values = shared.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(queries, keys, values, mask)
        x = _add(x, attention.o_proj(attended.transpose(1, 2).flatten(2)), gate)
        normed, gate = self.post_attention_layernorm(x, condition)
        opening = self.mlp.gate_proj(normed)
        opening = silu(opening) if self._llama else gelu(opening, approximate="tanh")
        return _add(x, self.mlp.down_proj(opening * self.mlp.up_proj(normed)), gate), cache


def _add(x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    return x + (branch if gate is None else branch * gate)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    (first, second), (cosine, sine) = x.chunk(2, -1), turns
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1).to(x.dtype)


class Decoder(nn.Module):
    """The residual stream is float32 under any precision. Without `output`, it gives only keys and values."""

    def __init__(self, size: Stack, kind: str, *, output: bool = True) -> None:
        super().__init__()
        self._size, self._output = size, output
        self.layers = nn.ModuleList(Layer(size, kind) for _ in range(size.depth))
        self.norm = Norm(size, kind)
        last = ("self_attn.q_proj", "self_attn.o_proj", "post_attention_layernorm", "mlp")
        self.unused = [] if output else ["norm", *(f"layers.{size.depth - 1}.{part}" for part in last)]

    def forward(
        self,
        x: Tensor,
        valid: Tensor | None = None,
        sees: Tensor | None = None,
        past: Context | None = None,
        *,
        condition: Tensor | None = None,
        keep: bool = False,
    ) -> tuple[Tensor, Context]:
        """The normed hidden states, and with `keep` the context for later tokens.

        x: [rows, tokens, width]. valid: [rows, tokens]. sees: [tokens, tokens], which of these tokens each attends to;
        unset, all. Each also attends to the `past`. A token's position counts the valid ones before it.
        """
        x, count = x.float(), x.shape[1]
        valid = torch.ones_like(x[..., 0], dtype=torch.bool) if valid is None else valid
        seen = valid if past is None else torch.cat([past.valid, valid], 1)
        mask = seen[:, None] if sees is None else seen[:, None] & pad(sees, (seen.shape[1] - count, 0), value=True)
        exponents = torch.arange(0, self._size.head_dim, 2, device=x.device) / self._size.head_dim
        angles = (seen.cumsum(1)[:, -count:, None, None] - 1) * (1 / self._size.theta**exponents)
        # Padding gets a zero query, and attends evenly to everything. That is finite, and is what openpi's does.
        turns = torch.stack([angles.cos(), angles.sin()]) * valid[..., None, None]
        mask, caches = (mask | ~valid[..., None])[:, None], []
        for number, layer in enumerate(self.layers):
            wanted = self._output or number < len(self.layers) - 1
            x, cache = layer(x, turns, mask if wanted else None, past and past.layers[number], condition)
            caches += [cache] if keep else []
        return self.norm(x, condition)[0] if self._output else x, Context(seen, caches)
