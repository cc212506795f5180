"""Llama, Qwen3 and Gemma, which differ only in their norms and their activation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, rms_norm, scaled_dot_product_attention, silu

from triga.device import rounded
from triga_embodied.vla.nn.block import Block
from triga_embodied.vla.nn.linear import Linear, container
from triga_embodied.vla.sizes import DecoderSizes


class KVCache(NamedTuple):
    """The keys and values of tokens that later ones attend to."""

    valid: Tensor | None
    """[rows, tokens]: false at padding. It is None if there is none."""
    layers: Sequence[Tensor]
    """For each layer, keys and values: [rows, tokens, 2, kv heads, head size]."""

    @property
    def lengths(self) -> Tensor:
        """[rows, 1]: the number of valid tokens in each row."""
        return (_all_valid(self.layers[0]) if self.valid is None else self.valid).sum(1, keepdim=True)

    def with_room(self, count: int) -> "KVCache":
        """Return a copy with `count` empty places at its end, for `Decoder.step` to fill."""
        valid = _all_valid(self.layers[0]) if self.valid is None else self.valid
        return KVCache(pad(valid, (0, count)), [pad(layer, (0, 0, 0, 0, 0, 0, 0, count)) for layer in self.layers])


class AttentionOptions(NamedTuple):
    """What a layer's attention is to do."""

    rope_cos_sin: Tensor
    """The cosines and sines of the rotary position embedding, as [2, rows, tokens, 1, head size / 2]."""
    mask: Tensor | None = None
    """[rows or 1, 1, queries or 1, keys]. Without it each query sees every key, unless it is `causal`."""
    causal: bool = False
    last_tokens: int | None = None
    """If it is set, only this many of the last tokens get an output."""
    keep: bool = False
    """Whether the new keys and values are returned."""
    slot: Tensor | None = None
    """[1]: the place in the past at which a single new token is written. Without it, new tokens follow the past."""


class Norm(nn.Module):
    """RMSNorm, and the gate of the branch that follows it.

    `llama` and `qwen3` scale by its weight, and `gemma` by one more. `adaptive` takes scale, shift and gate from a
    condition.
    """

    def __init__(self, size: DecoderSizes, kind: str) -> None:
        super().__init__()
        self._eps, self._kind = size.eps, kind
        if kind == "adaptive":
            self.dense = Linear(size.width, 3 * size.width)
        else:
            self.weight = nn.Parameter(torch.zeros(size.width) if kind == "gemma" else torch.ones(size.width))

    def forward(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = rms_norm(x, x.shape[-1:], eps=self._eps)
        if self._kind != "adaptive":
            weight = self.weight.float()
            return x * (1 + weight if self._kind == "gemma" else weight), None
        scale, shift, gate = self.dense(condition).float()[:, None].chunk(3, -1)
        return x * (1 + scale) + shift, gate


class Layer(Block):
    """One layer of Llama, Qwen3 or Gemma: attention, and then a gated perceptron."""

    def __init__(self, size: DecoderSizes, kind: str) -> None:
        super().__init__()
        self._size, self._kind, width = size, kind, size.width
        queries, keys = size.heads * size.head_dim, size.kv_heads * size.head_dim
        self.input_layernorm, self.post_attention_layernorm = Norm(size, kind), Norm(size, kind)
        attention = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "o": (queries, width)}
        mlp = {"gate": (width, size.inner), "up": (width, size.inner), "down": (size.inner, width)}
        self.self_attn: Any = container(**{f"{name}_proj": Linear(*shape, False) for name, shape in attention.items()})
        self.mlp: Any = container(**{f"{name}_proj": Linear(*shape, False) for name, shape in mlp.items()})
        if kind == "qwen3":
            self.self_attn.q_norm, self.self_attn.k_norm = (
                Norm(replace(size, width=size.head_dim), kind) for _ in "qk"
            )

    def forward(
        self, x: Tensor, options: AttentionOptions, past: Tensor | None, condition: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the output, and the new keys and values, as far as `options` asks for them."""
        size, attention = self._size, self.self_attn
        normed, gate = self.input_layernorm(x, condition)
        normed = rounded(normed)
        keys, values = (p(normed).unflatten(-1, (size.kv_heads, -1)) for p in (attention.k_proj, attention.v_proj))
        if self._kind == "qwen3":
            keys = rounded(attention.k_norm(keys, None)[0])
        keys = rotate(keys, options.rope_cos_sin)
        new = torch.stack([keys, values], 2)
        cache = new if options.keep else None
        if options.last_tokens == 0:
            return None, cache
        if past is not None:
            seen = torch.cat([past, new], 1) if options.slot is None else past.index_copy_(1, options.slot, new)
            keys, values = seen.unbind(2)
        return self.attend_and_mix(x, normed, keys, values, options, gate, condition), cache

    def attend_and_mix(
        self,
        x: Tensor,
        normed: Tensor,
        keys: Tensor,
        values: Tensor,
        options: AttentionOptions,
        gate: Tensor | None = None,
        condition: Tensor | None = None,
    ) -> Tensor:
        """Run the rest of the layer, given the [rows, tokens, kv heads, head size] keys and values to attend to."""
        attention, rope_cos_sin = self.self_attn, options.rope_cos_sin
        if options.last_tokens is not None:
            x, normed = x[:, -options.last_tokens :], normed[:, -options.last_tokens :]
            rope_cos_sin = rope_cos_sin[:, :, -options.last_tokens :]
        queries = attention.q_proj(normed).unflatten(-1, (self._size.heads, -1))
        if self._kind == "qwen3":
            queries = rounded(attention.q_norm(queries, None)[0])
        queries = rotate(queries, rope_cos_sin)
        attended = _attend(queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), options)
        x = _add(x, attention.o_proj(attended.transpose(1, 2).flatten(2)), gate)
        normed, gate = self.post_attention_layernorm(x, condition)
        normed = rounded(normed)
        activated = self.mlp.gate_proj(normed)
        activated = silu(activated) if self._kind in ("llama", "qwen3") else gelu(activated, approximate="tanh")
        return _add(x, self.mlp.down_proj(activated * self.mlp.up_proj(normed)), gate)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
    """Compute attention, with grouped keys. Queries, keys and values are each [rows, heads, tokens, head size]."""
    rows, heads, count, head_size = queries.shape
    sharing = heads // keys.shape[1]
    if options.causal or sharing == 1:
        return scaled_dot_product_attention(
            queries, keys, values, options.mask, is_causal=options.causal, enable_gqa=sharing > 1
        )
    # The heads that share keys stand in for more tokens. Copying the keys for each head would be slow, and with
    # expanded ones, of stride 0, torch 2.13's CUDA kernel can take the wrong row of the mask.
    folded = queries.reshape(rows, keys.shape[1], sharing * count, head_size)
    mask = options.mask if options.mask is None or options.mask.shape[2] == 1 else options.mask.repeat(1, 1, sharing, 1)
    return scaled_dot_product_attention(folded, keys, values, mask).reshape(rows, heads, count, head_size)


def _all_valid(tokens: Tensor) -> Tensor:
    return torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)


def _add(x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    return x + (branch if gate is None else branch * gate)


def rotate(x: Tensor, rope_cos_sin: Tensor) -> Tensor:
    """Apply the rotary position embedding to [rows, tokens, heads, head size]."""
    first, second = x.chunk(2, -1)
    cosine, sine = rope_cos_sin[0], rope_cos_sin[1]
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1).to(x.dtype)


class Decoder(nn.Module):
    """A stack of Llama's or Gemma's layers, with their last norm.

    The residual stream is float32 under any precision. Without `output`, it gives only keys and values.

    The states of padding mean nothing, unless `reads_padding` has them computed as openpi does.
    """

    def __init__(self, size: DecoderSizes, kind: str, *, output: bool = True, reads_padding: bool = False) -> None:
        super().__init__()
        self._reads_padding = reads_padding
        self._size, self._output = size, output
        self.layers = nn.ModuleList(Layer(size, kind) for _ in range(size.depth))
        self.norm = Norm(size, kind)
        last = ("self_attn.q_proj", "self_attn.o_proj", "post_attention_layernorm", "mlp")
        self.unused = [] if output else ["norm", *(f"layers.{size.depth - 1}.{part}" for part in last)]

    def forward(
        self,
        x: Tensor,
        valid: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past: KVCache | None = None,
        *,
        causal: bool = False,
        condition: Tensor | None = None,
        keep: bool = False,
        last_tokens: int | None = None,
    ) -> tuple[Tensor, KVCache]:
        """Return the normed hidden states of the `last_tokens`, and with `keep` the context of all.

        x: [rows, tokens, width]. valid: [rows, tokens], or None without padding.
        attention_mask: [tokens, tokens], which of these tokens each attends to. Without it, each attends to all, or if
        `causal` to those up to itself. Each also attends to the `past`.
        A token's position counts the valid ones before it.
        """
        x, count = x.float(), x.shape[1]
        padded = valid is not None or (past is not None and past.valid is not None)
        seen = _all_valid(x) if valid is None else valid
        if past is not None:
            seen = torch.cat([_all_valid(past.layers[0]) if past.valid is None else past.valid, seen], 1)
        rope_cos_sin = rotary_embedding(self._size, seen.cumsum(1)[:, -count:] - 1)
        if causal:
            attention_mask = torch.ones(count, count, dtype=torch.bool, device=x.device).tril()

        mask = seen[:, None, None] if padded else None
        if attention_mask is not None:
            allowed = pad(attention_mask, (seen.shape[1] - count, 0), value=True)[None, None]
            mask = allowed if mask is None else mask & allowed
        if self._reads_padding and valid is not None and mask is not None:
            # Padding gets a zero query, and attends evenly to everything, as openpi's does.
            rope_cos_sin = rope_cos_sin * valid[..., None, None]
            mask = mask | ~valid[:, None, :, None]

        options = AttentionOptions(rope_cos_sin, mask, keep=keep)
        last_options = options._replace(last_tokens=last_tokens if self._output else 0)
        if last_tokens is not None and mask is not None:
            last_options = last_options._replace(mask=mask[:, :, -last_tokens:])
        if causal and not padded and past is None:
            options = options._replace(mask=None, causal=True)
            if last_tokens == 1:
                last_options = last_options._replace(mask=None)  # the last token sees all

        caches = []
        for number, layer in enumerate(self.layers):
            is_last = number == len(self.layers) - 1
            x, cache = layer(x, last_options if is_last else options, past and past.layers[number], condition)
            caches += [cache] if keep else []
        return self.norm(x, condition)[0] if self._output else x, KVCache(seen if padded else None, caches)

    def step(self, x: Tensor, context: KVCache, slot: int) -> Tensor:
        """Write one more token, [rows, 1, width], into the empty place `slot` of a context, and return its state."""
        assert context.valid is not None
        context.valid[:, slot].fill_(True)
        rope_cos_sin = rotary_embedding(self._size, context.lengths - 1)
        options = AttentionOptions(
            rope_cos_sin, context.valid[:, None, None], slot=torch.full((1,), slot, device=x.device)
        )
        x = x.float()
        for layer, past in zip(self.layers, context.layers, strict=True):
            x, _ = layer(x, options, past, None)
        return self.norm(x, None)[0]


def rotary_embedding(size: DecoderSizes, positions: Tensor) -> Tensor:
    """Turn [rows, tokens] positions into the `rope_cos_sin` of `AttentionOptions`."""
    exponents = torch.arange(0, size.head_dim, 2, device=positions.device) / size.head_dim
    angles = positions[:, :, None, None] * (1 / size.theta**exponents)
    return torch.stack([angles.cos(), angles.sin()])
