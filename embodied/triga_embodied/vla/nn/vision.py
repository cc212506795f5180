"""The vision transformer that every family uses, under timm's names or under transformers'."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from triga.device import rounded
from triga_embodied.vla.nn.block import Block
from triga_embodied.vla.nn.linear import Linear, Projector, container
from triga_embodied.vla.sizes import PATCH, PATCHES, SIDE, VisionSizes


def patches(pixels: Tensor, patch: int = PATCH) -> Tensor:
    """Cut [images, height, width, 3] into [images, patches, 3 x patch x patch], row by row."""
    return pixels.unfold(1, patch, patch).unfold(2, patch, patch).flatten(3).flatten(1, 2)


def pixel_shuffle(features: Tensor, rows: int, factor: int) -> Tensor:
    """Join each square of `factor` patches a side into one token. Both are in reading order.

    With 4 rows of 4 and a factor of 2, the first token has patches 0, 1, 4 and 5, and the second 2, 3, 6 and 7.
    """
    squares = features.unflatten(1, (rows // factor, factor, -1, factor)).transpose(2, 3)
    return squares.flatten(3).flatten(1, 2)


def attend(heads: int, queries: Tensor, keys: Tensor, values: Tensor, valid: Tensor | None = None) -> Tensor:
    """Let [rows, tokens, width] queries attend to all the keys, or to those that are [rows, tokens] `valid`."""
    queries, keys, values = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    mask = None if valid is None else valid[:, None, None]
    return scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)


def _norm(size: VisionSizes) -> nn.LayerNorm:
    return nn.LayerNorm(size.width, eps=1e-6)


class TimmBlock(Block):
    """One layer of a vision transformer, under timm's names."""

    def __init__(self, size: VisionSizes, scaled: bool) -> None:
        super().__init__()
        self._heads, self.norm1, self.norm2 = size.heads, _norm(size), _norm(size)
        self.attn: Any = container(qkv=Linear(size.width, 3 * size.width), proj=Linear(size.width, size.width))
        self.mlp = Projector(size.width, size.inner, size.width)
        self.ls1, self.ls2 = (container(scale_factor=torch.empty(size.width)) if scaled else None for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        attended = self.attn.proj(attend(self._heads, *self.attn.qkv(self.norm1(x)).chunk(3, -1)))
        x = x + (attended * self.ls1.scale_factor if self.ls1 else attended)
        mixed = self.mlp(self.norm2(x))
        return x + (mixed * self.ls2.scale_factor if self.ls2 else mixed)


class TimmTower(nn.Module):
    """DINOv2 or SigLIP as OpenVLA reads it: the patches that leave its second-to-last block."""

    def __init__(self, size: VisionSizes, *, dino: bool) -> None:
        super().__init__()
        self._dino, self._depth, width = dino, size.depth - 1, size.width
        self.patch_embed: Any = container(proj=Linear((3, PATCH, PATCH), width))
        self.pos_embed = nn.Parameter(torch.empty(1, PATCHES, width))
        self.blocks = nn.ModuleList(TimmBlock(size, scaled=dino) for _ in range(size.depth))
        self.norm = _norm(size)
        self.unused = [f"blocks.{self._depth}", "norm"]
        if dino:
            self.cls_token, self.reg_token = (nn.Parameter(torch.empty(1, count, width)) for count in (1, 4))
        else:
            linears = {"q": Linear(width, width), "kv": Linear(width, 2 * width), "proj": Linear(width, width)}
            rest = {"norm": _norm(size), "mlp": Projector(width, size.inner, width)}
            self.attn_pool = container(latent=torch.empty(1, 1, width), **linears, **rest)
            self.unused.append("attn_pool")

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.patch_embed.proj(patches(pixels)).float() + self.pos_embed
        if self._dino:
            x = torch.cat([token.expand(len(x), -1, -1).float() for token in (self.cls_token, self.reg_token, x)], 1)
        for index in range(self._depth):
            x = self.blocks[index](x)
        return x[:, -PATCHES:]


class SiglipBlock(Block):
    """One layer of SigLIP, under transformers' names."""

    def __init__(self, size: VisionSizes) -> None:
        super().__init__()
        self._heads, self.layer_norm1, self.layer_norm2 = size.heads, _norm(size), _norm(size)
        names = ("q_proj", "k_proj", "v_proj", "out_proj")
        self.self_attn: Any = container(**{name: Linear(size.width, size.width) for name in names})
        self.mlp = Projector(size.width, size.inner, size.width, approximate="tanh")

    def forward(self, x: Tensor) -> Tensor:
        attention, normed = self.self_attn, rounded(self.layer_norm1(x))
        projections = (layer(normed) for layer in (attention.q_proj, attention.k_proj, attention.v_proj))
        x = x + attention.out_proj(attend(self._heads, *projections))
        return x + self.mlp(self.layer_norm2(x))


class SiglipTower(nn.Module):
    """The SigLIP vision tower with all its blocks. It was trained on frames of `side` pixels."""

    def __init__(self, size: VisionSizes, side: int = SIDE, patch: int = PATCH) -> None:
        super().__init__()
        self._patch, self._grid = patch, side // patch
        positions = container(weight=torch.empty(self._grid**2, size.width))
        self.embeddings: Any = container(
            patch_embedding=Linear((3, patch, patch), size.width), position_embedding=positions
        )
        self.encoder: Any = container(layers=nn.ModuleList(SiglipBlock(size) for _ in range(size.depth)))
        self.post_layernorm = _norm(size)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.embeddings.patch_embedding(patches(pixels, self._patch)).float()
        x = x + self._positions(pixels.shape[1] // self._patch)
        for block in self.encoder.layers:
            x = block(x)
        return self.post_layernorm(x)

    def _positions(self, grid: int) -> Tensor:
        """Return the position embeddings for `grid` patches a side.

        On a grid of another size, a patch takes the embedding of the place where it begins. With 32 places a side and
        16 patches, those are the rows and columns 0, 2, 4 and so on.
        """
        weight = self.embeddings.position_embedding.weight
        if grid == self._grid:
            return weight
        places = torch.arange(grid, device=weight.device) * self._grid // grid
        return weight[(places[:, None] * self._grid + places).flatten()]
