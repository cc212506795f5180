"""GR00T's backbone: Qwen3-VL's vision tower, and the first layers of its language model."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu, interpolate, pad

from triga.device import full_precision, rounded
from triga_embodied.vla.groot.sizes import QwenSizes
from triga_embodied.vla.nn.block import Block
from triga_embodied.vla.nn.decoder import AttentionOptions, Layer, Norm, rotate
from triga_embodied.vla.nn.linear import Linear, container
from triga_embodied.vla.nn.vision import attend, patches, pixel_shuffle
from triga_embodied.vla.robot import prompts
from triga_embodied.vla.sizes import VisionSizes

_VISION_THETA = 10_000.0


class VisionBlock(Block):
    """One layer of Qwen3-VL's vision tower, whose attention turns with each patch's row and column."""

    def __init__(self, size: VisionSizes) -> None:
        super().__init__()
        width, self._heads = size.width, size.heads
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.attn: Any = container(qkv=Linear(width, 3 * width), proj=Linear(width, width))
        self.mlp: Any = container(linear_fc1=Linear(width, size.inner), linear_fc2=Linear(size.inner, width))

    def forward(self, x: Tensor, rope_cos_sin: Tensor) -> Tensor:
        *unturned, values = self.attn.qkv(self.norm1(x)).chunk(3, -1)
        queries, keys = (rotate(each.unflatten(-1, (self._heads, -1)), rope_cos_sin).flatten(2) for each in unturned)
        x = x + self.attn.proj(attend(self._heads, queries, keys, values))
        return x + self.mlp.linear_fc2(gelu(self.mlp.linear_fc1(self.norm2(x)), approximate="tanh"))


class Merger(nn.Module):
    """A perceptron that turns each square of patches into one of the language model's tokens."""

    def __init__(self, size: QwenSizes, *, norms_squares: bool) -> None:
        super().__init__()
        self._merge, self._norms_squares = size.merge, norms_squares
        merged = size.vision.width * size.merge**2
        self.norm = nn.LayerNorm(merged if norms_squares else size.vision.width, eps=1e-6)
        self.linear_fc1, self.linear_fc2 = Linear(merged, merged), Linear(merged, size.language.width)

    def forward(self, x: Tensor, rows: int) -> Tensor:
        if self._norms_squares:
            squares = self.norm(pixel_shuffle(x, rows, self._merge))
        else:
            squares = pixel_shuffle(self.norm(x), rows, self._merge)
        return self.linear_fc2(gelu(self.linear_fc1(squares))).float()


class VisionTower(nn.Module):
    """Qwen3-VL's vision tower, for frames of any size."""

    def __init__(self, size: QwenSizes) -> None:
        super().__init__()
        self._size, width = size, size.vision.width
        self.patch_embed: Any = container(proj=Linear((3, size.frames_in_patch, size.patch, size.patch), width))
        self.pos_embed: Any = container(weight=torch.empty(size.positions, width))
        self.blocks = nn.ModuleList(VisionBlock(size.vision) for _ in range(size.vision.depth))
        self.merger = Merger(size, norms_squares=False)
        self.deepstack_merger_list = nn.ModuleList(Merger(size, norms_squares=True) for _ in size.deepstack)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return [images, tokens, features]: each token's embedding, and beside it those of the `deepstack` layers."""
        size = self._size
        rows, columns = (side // size.patch for side in pixels.shape[1:3])
        by_colour = patches(pixels, size.patch).unflatten(-1, (3, 1, -1))
        x = self.patch_embed.proj(by_colour.expand(-1, -1, -1, size.frames_in_patch, -1).flatten(2)).float()
        x = x + self._positions(rows, columns)

        quarter = size.vision.width // size.vision.heads // 4
        frequencies = _VISION_THETA ** (-torch.arange(quarter, device=x.device) / quarter)
        rope_cos_sin = _cos_sin((_grid(rows, columns, x.device)[..., None] * frequencies).flatten(1))
        earlier: list[Tensor] = []
        for number, block in enumerate(self.blocks):
            x = block(x, rope_cos_sin)
            if number in size.deepstack:
                earlier.append(self.deepstack_merger_list[len(earlier)](x, rows))
        return torch.cat([self.merger(x, rows), *earlier], -1)

    @full_precision()
    def _positions(self, rows: int, columns: int) -> Tensor:
        """Stretch the square table of position embeddings over this grid, and return [patches, width]."""
        side = math.isqrt(self._size.positions)
        table = self.pos_embed.weight.float().T.reshape(1, -1, side, side)
        return interpolate(table, (rows, columns), mode="bilinear", align_corners=True)[0].flatten(1).T


class QwenVL(nn.Module):
    """GR00T's backbone, which reads the frames and then the prompt, causally.

    `opening` has the ids of the chat template around the cameras' tokens.
    """

    opening_ids: Tensor

    def __init__(self, size: QwenSizes, opening: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self._size, language = size, size.language
        self._opening_lengths = [len(part) for part in opening]
        ids = torch.tensor([each for part in opening for each in part], device="cpu")
        self.register_buffer("opening_ids", ids, persistent=False)
        self.visual = VisionTower(size)
        self.language_model: Any = container(
            embed_tokens=container(weight=torch.empty(size.vocabulary, language.width)),
            layers=nn.ModuleList(Layer(language, "qwen3") for _ in range(language.depth)),
            norm=Norm(language, "qwen3"),
        )
        self.unused = ["language_model.norm"]

    def token_grid(self, frames: Tensor) -> tuple[int, int]:
        """Return the rows and the columns of tokens that each of [..., height, width, 3] frames becomes."""
        side = self._size.patch * self._size.merge
        return frames.shape[-3] // side, frames.shape[-2] // side

    def encode_images(self, frames: Tensor) -> Tensor:
        """Run the vision tower, and return [decisions, cameras x tokens, features]."""
        features = self.visual(frames.flatten(0, 1) / 255 * 2 - 1)
        return features.unflatten(0, frames.shape[:2]).flatten(1, 2)

    def forward(self, frames: Tensor, prompt: prompts.Padded, image_features: Tensor | None = None) -> prompts.Padded:
        """Return the last layer's states, before any norm: the images' tokens first, and then the text's.

        Padding comes last, where no other token attends to it.
        """
        features = self.encode_images(frames) if image_features is None else image_features
        image_tokens, *deepstack = features.split(self._size.language.width, -1)
        ids = torch.cat([self.opening_ids.expand(len(frames), -1), prompt.values], 1)
        text_tokens = embedding(ids, self.language_model.embed_tokens.weight).float()
        *before_images, after_last = self._opening_lengths
        text_lengths = [*before_images, after_last + prompt.values.shape[1]]

        x = _interleaved(text_tokens, text_lengths, image_tokens)
        options = AttentionOptions(self._rotary_embedding(text_lengths, frames), causal=True)
        for number, layer in enumerate(self.language_model.layers):
            x, _ = layer(x, options, None, None)
            if number < len(deepstack):
                x = x + _interleaved(torch.zeros_like(text_tokens), text_lengths, deepstack[number])

        per_camera = image_tokens.shape[1] // frames.shape[1]
        parts = x.split([length for text in text_lengths for length in (text, per_camera)][:-1], 1)
        states = rounded(torch.cat([*parts[1::2], *parts[::2]], 1))
        before_prompt = states.shape[1] - prompt.values.shape[1]
        return prompts.Padded(
            states, None if prompt.valid is None else pad(prompt.valid, (before_prompt, 0), value=True)
        )

    def _rotary_embedding(self, text_lengths: Sequence[int], frames: Tensor) -> Tensor:
        """Give each token a time, a row and a column, which take turns among a head's frequencies.

        Two tokens of text, an image of 2 by 2 tokens, and one more of text:

            time    0 1 2 2 2 2 4
            row     0 1 2 2 3 3 4
            column  0 1 2 3 2 3 4
        """
        device, language, grid = frames.device, self._size.language, self.token_grid(frames)
        in_image = pad(_grid(*grid, device), (1, 0))
        parts, start = [], 0
        for length in text_lengths:
            parts.append(start + torch.arange(length, device=device)[:, None].expand(-1, 3))
            parts.append(start + length + in_image)
            start += length + max(grid)
        positions = torch.cat(parts[:-1])

        numbers = torch.arange(language.head_dim // 2, device=device)
        axes = torch.zeros_like(numbers)
        for axis in (1, 2):
            axes = torch.where((numbers % 3 == axis) & (numbers < 3 * self._size.rope_sections[axis]), axis, axes)
        return _cos_sin(positions[:, axes] / language.theta ** (2 * numbers / language.head_dim))


def _interleaved(text: Tensor, text_lengths: Sequence[int], images: Tensor) -> Tensor:
    """Put one camera's tokens between each two runs of text."""
    first, *later = text.split(list(text_lengths), 1)
    pairs = zip(images.chunk(len(later), 1), later, strict=True)
    return torch.cat([first, *(part for pair in pairs for part in pair)], 1)


def _grid(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return [rows x columns, 2]: each place's row and column, in reading order."""
    places = torch.arange(rows * columns, device=device)
    return torch.stack([places // columns, places % columns], 1)


def _cos_sin(angles: Tensor) -> Tensor:
    """Turn [tokens, head size / 2] angles into the `rope_cos_sin` of `AttentionOptions`."""
    return torch.stack([angles.cos(), angles.sin()])[:, None, :, None]
