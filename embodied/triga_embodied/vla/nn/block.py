"""The mark of a repeated layer."""

from torch import nn


class Block(nn.Module):
    """One of a transformer's repeated layers. Each is sharded, compiled and recomputed by itself."""


def blocks_in(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if isinstance(inner, Block)]
