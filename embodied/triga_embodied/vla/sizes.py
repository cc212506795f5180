"""The sizes of the transformers that the families are made of."""

from dataclasses import dataclass

SIDE, PATCH = 224, 14
"""The side of a frame and of a patch, in pixels, for a vision tower that does not say otherwise."""
PATCHES = (SIDE // PATCH) ** 2


@dataclass(frozen=True)
class VisionSizes:
    """The sizes of a vision transformer."""

    width: int
    depth: int
    heads: int
    inner: int

    @property
    def linears(self) -> list[tuple[int, int]]:
        """The shapes of one block's linear layers, as (inputs, outputs)."""
        return [(self.width, 3 * self.width), (self.width, self.width), *[(self.width, self.inner)] * 2]


@dataclass(frozen=True)
class DecoderSizes(VisionSizes):
    """The sizes of a Llama or a Gemma."""

    kv_heads: int
    head_dim: int
    eps: float = 1e-6
    theta: float = 10_000.0

    @property
    def linears(self) -> list[tuple[int, int]]:
        outputs = [self.heads * self.head_dim, self.kv_heads * self.head_dim] * 2 + [self.inner] * 3
        return [(self.width, count) for count in outputs]

    @property
    def cache_per_token(self) -> int:
        """The numbers in one token's keys and values, over all layers."""
        return 2 * self.depth * self.kv_heads * self.head_dim
