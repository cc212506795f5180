"""Compiling and recomputing a model's repeated layers in place, so that every tensor keeps its name."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from triga.compilation.compiler import Compiler, Function


class BlockForward:
    """A callable that stands in for a block's `forward`.

    FSDP2's hooks stay outside it, and recomputation wraps the compiled graph.
    """

    def __init__(self, plain: Function) -> None:
        self._plain = plain
        self.compiler = Compiler(enabled=False)
        self.recomputed = False
        self.early_stop = True

    @classmethod
    def of(cls, block: nn.Module) -> "BlockForward":
        """Return the block's own, which the first call installs."""
        forward = block.forward
        if not isinstance(forward, cls):
            forward = block.forward = cls(forward)
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def call(forward: Function) -> Any:
            if not (self.recomputed and torch.is_grad_enabled()):
                return forward(*args, **kwargs)
            # Randomness is keyed, so torch's own generator need not be read, which a CUDA graph would forbid.
            run = partial(forward, **kwargs)
            return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, early_stop=self.early_stop)

        return self.compiler.run(self._plain, call)


def compile_blocks(blocks: Iterable[nn.Module], compiler: Compiler) -> None:
    for block in blocks:
        BlockForward.of(block).compiler = compiler


def recompute_first(blocks: Sequence[nn.Module], count: int, *, early_stop: bool = True) -> None:
    """Have the first `count` blocks run again in the backward pass, and the others keep their activations.

    Without `early_stop` each runs again to its end, as a block that ends in a collective must.
    """
    for index, block in enumerate(blocks):
        forward = BlockForward.of(block)
        forward.recomputed = index < count
        forward.early_stop = early_stop
