"""CUDA graphs, each of which replays all the kernels of a function in one launch.

A graph records addresses. Its function must never read the device, and must find every tensor that it did not make
where it was at the capture. On a CPU the function is simply called, on the same fixed tensors, so a CPU can check both.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from triga import perf
from triga.compilation.compiler import Compiler, no_autocast_cache
from triga.device import capture_graph, has_graphs
from triga_envs.errors import first_line, is_out_of_memory

log = logging.getLogger(__name__)

T = TypeVar("T")


class Graphs:
    """The graphs of one policy. They run one at a time, and so share one pool of memory."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._inputs: dict[Hashable, Any] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graphs":
        return Graphs(self._compiler)

    def clear(self) -> None:
        """Free the graphs. Call it before any tensor that they use is moved or freed."""
        self._captured.clear()
        self._inputs.clear()

    def replay(self, key: Hashable, device: torch.device, function: Callable[[], T]) -> T:
        """Run `function` once. Its first call under a `key` runs it plainly, which compiles it, and then captures it.

        The next replay of any of these graphs may overwrite the result.
        """
        if key in self._captured:
            graph, outputs = self._captured[key]
            graph.replay()
            return outputs
        if not can_capture(self._compiler, device):
            return function()
        with no_autocast_cache():
            outputs = function()
            self._capture(key, function)
        return outputs

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, by a graph for each set of shapes and of arguments that are not tensors."""
        key = signature(function, arguments)
        if key in self._inputs:
            copy_into(self._inputs[key], arguments)
        else:
            self._inputs[key] = copy_of(arguments)
        fixed = self._inputs[key]
        device = next(leaf.device for leaf in tree_leaves(fixed) if isinstance(leaf, Tensor))
        outputs = self.replay(key, device, lambda: function(*fixed))
        return tree_map_only(Tensor, Tensor.clone, outputs)

    def _capture(self, key: Hashable, function: Callable[[], Any]) -> None:
        pool = next((graph.pool() for graph, _ in self._captured.values()), None)
        try:
            self._captured[key] = capture(function, pool)
        except RuntimeError as error:
            self._compiler.captures = False
            warn_of_failed_capture(error)


def can_capture(compiler: Compiler, device: torch.device) -> bool:
    return has_graphs(device) and compiler.captures


def capture(function: Callable[[], T], pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    captured = capture_graph(function, pool)
    perf.count_capture()
    return captured


def warn_of_failed_capture(error: RuntimeError) -> None:
    cause = "there is no memory for it" if is_out_of_memory(error) else first_line(error)[:200]
    log.warning(f"a CUDA graph could not be captured, so the run goes on without, more slowly ({cause}).")


def signature(function: Callable[..., Any], arguments: Any) -> Hashable:
    """Return what two calls must have in common for one graph to serve both."""
    leaves, structure = tree_flatten(arguments)
    described = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return function, structure, described


def copy_of(arguments: T) -> T:
    return tree_map_only(Tensor, lambda tensor: tensor.new_empty(tensor.shape).copy_(tensor), arguments)


def copy_into(fixed: Any, arguments: Any) -> None:
    for target, leaf in zip(tree_leaves(fixed), tree_leaves(arguments), strict=True):
        if isinstance(leaf, Tensor):
            target.copy_(leaf)
