"""GR00T's action head: a diffusion transformer that reads the backbone's text and images in turn."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, silu

from triga.device import rounded
from triga_embodied.vla.groot.sizes import HeadSizes
from triga_embodied.vla.nn.block import Block
from triga_embodied.vla.nn.linear import Float32Linear, Linear, container
from triga_embodied.vla.nn.vision import attend
from triga_embodied.vla.robot import prompts
from triga_embodied.vla.sizes import VisionSizes

EMBODIMENT_LAYERS = (
    *("state_encoder.layer1", "state_encoder.layer2", "action_decoder.layer1", "action_decoder.layer2"),
    *("action_encoder.W1", "action_encoder.W2", "action_encoder.W3"),
)
"""A checkpoint has a table of each of these, with a row for each embodiment. Only one robot's row is held."""
_TIME_FEATURES = 256


class Observed(NamedTuple):
    """What the diffusion transformer reads in every denoising step. The first three are [decisions, tokens, width]."""

    images: Tensor
    text: Tensor
    state: Tensor
    text_valid: Tensor | None


class TransformerBlock(Block):
    """One layer, under diffusers' names. With `timed`, the time shifts and scales its input, and its norms are bare."""

    def __init__(self, size: VisionSizes, *, timed: bool, context_width: int | None = None) -> None:
        super().__init__()
        width, read, self._heads = size.width, context_width or size.width, size.heads
        self.norm1: Any = container(linear=Linear(width, 2 * width)) if timed else nn.LayerNorm(width)
        self.norm3 = nn.LayerNorm(width, elementwise_affine=not timed)
        projections = {"to_q": Linear(width, width), "to_k": Linear(read, width), "to_v": Linear(read, width)}
        self.attn1: Any = container(**projections, to_out=nn.ModuleList([Linear(width, width)]))
        layers = {"0": container(proj=Linear(width, size.inner)), "2": Linear(size.inner, width)}
        self.ff: Any = container(net=nn.ModuleDict(layers))

    def forward(self, x: Tensor, time: Tensor | None, context: Tensor | None, valid: Tensor | None) -> Tensor:
        """Attend to the `context`, or else to `x` itself, but only to the tokens that are `valid`."""
        if time is None:
            normed = rounded(self.norm1(x))
        else:
            scale, shift = self.norm1.linear(time).float()[:, None].chunk(2, -1)
            normed = rounded(layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        attention, read = self.attn1, normed if context is None else context
        attended = attend(self._heads, attention.to_q(normed), attention.to_k(read), attention.to_v(read), valid)
        x = x + attention.to_out[0](attended)
        return x + self.ff.net["2"](gelu(self.ff.net["0"].proj(self.norm3(x)), approximate="tanh"))


class ActionHead(nn.Module):
    """GR00T's action head, for one embodiment."""

    def __init__(self, size: HeadSizes, backbone_width: int) -> None:
        super().__init__()
        self._size, width = size, size.dit.width
        self.vlln = nn.LayerNorm(backbone_width)
        refiners = (TransformerBlock(size.refiner, timed=False) for _ in range(size.refiner.depth))
        self.vl_self_attention: Any = container(transformer_blocks=nn.ModuleList(refiners))
        self.state_encoder: Any = container(
            layer1=Float32Linear(size.state_dims, size.output), layer2=Float32Linear(size.output, width)
        )
        self.action_encoder: Any = container(
            W1=Float32Linear(size.action_dims, width), W2=Linear(2 * width, width), W3=Linear(width, width)
        )
        self.action_decoder: Any = container(
            layer1=Float32Linear(size.output, size.output), layer2=Float32Linear(size.output, size.action_dims)
        )
        self.position_embedding: Any = container(weight=torch.empty(size.positions, width))
        time = container(linear_1=Float32Linear(_TIME_FEATURES, width), linear_2=Float32Linear(width, width))
        blocks = (
            TransformerBlock(size.dit, timed=True, context_width=None if number % 2 else backbone_width)
            for number in range(size.dit.depth)
        )
        self.model: Any = container(
            timestep_encoder=container(timestep_embedder=time),
            transformer_blocks=nn.ModuleList(blocks),
            proj_out_1=Float32Linear(width, 2 * width),
            proj_out_2=Float32Linear(width, size.output),
        )

    def observe(self, backbone: prompts.Padded, image_tokens: int, state: Tensor) -> tuple[Observed, Tensor]:
        """Refine the backbone's tokens, of which the images' come first. Also return their mean, beside the state's.

        NVIDIA's code lets the tokens attend to padding here, so that its actions depend on the rest of the batch.
        These are the ones that it gives for a batch of one.
        """
        x, valid = self.vlln(backbone.values.float()), backbone.valid
        for block in self.vl_self_attention.transformer_blocks:
            x = block(x, None, None, valid)
        state_token = self.state_encoder.layer2(self.state_encoder.layer1(state).relu())
        mean = x.mean(1) if valid is None else (x * valid[..., None]).sum(1) / valid.sum(1, keepdim=True)
        images, text = (rounded(part).contiguous() for part in x.tensor_split([image_tokens], 1))
        text_valid = None if valid is None else valid[:, image_tokens:].contiguous()
        return Observed(images, text, state_token[:, None], text_valid), torch.cat([mean, state_token], -1)

    def forward(self, observed: Observed, actions: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        """Return the velocity towards clean actions, and the states that it came from. `progress` is 0 for noise."""
        size, dit = self._size, self.model
        bucket = (progress.double() * size.time_buckets + 1e-6).floor().float()  # or 0.1 could fall just short of 100
        x = torch.cat([observed.state, self._action_tokens(actions, bucket)], 1)
        angles, embedder = _angles(bucket, _TIME_FEATURES // 2, _TIME_FEATURES // 2 - 1), dit.timestep_encoder
        time = embedder.timestep_embedder.linear_1(torch.cat([angles.cos(), angles.sin()], -1))
        time = silu(embedder.timestep_embedder.linear_2(silu(time)))

        for number, block in enumerate(dit.transformer_blocks):
            if number % 2:
                x = block(x, time, None, None)
            elif number % (2 * size.text_every):
                x = block(x, time, observed.images, None)
            else:
                x = block(x, time, observed.text, observed.text_valid)
        shift, scale = dit.proj_out_1(time)[:, None].chunk(2, -1)
        hidden = dit.proj_out_2(layer_norm(x[:, 1:], x.shape[-1:], eps=1e-6) * (1 + scale) + shift)
        return self.action_decoder.layer2(self.action_decoder.layer1(hidden).relu()), hidden

    def _action_tokens(self, actions: Tensor, bucket: Tensor) -> Tensor:
        encoder, half = self.action_encoder, self._size.dit.width // 2
        tokens, angles = encoder.W1(actions), _angles(bucket, half, half)
        time = torch.cat([angles.sin(), angles.cos()], -1)[:, None].expand_as(tokens)
        tokens = encoder.W3(silu(encoder.W2(torch.cat([tokens, time], -1))))
        return tokens.float() + self.position_embedding.weight[: actions.shape[1]]


def _angles(bucket: Tensor, count: int, span: int) -> Tensor:
    """Return [rows, count] angles, whose frequencies fall by a factor of 10,000 over `span` of them."""
    return bucket[:, None] * (torch.arange(count, device=bucket.device) * (-math.log(10_000) / span)).exp()
