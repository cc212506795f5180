"""`torch.compile`, with one graph for inputs of any size, a cache on disk, and a way on when it fails."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from triga_envs.errors import first_line, is_out_of_memory
from triga_envs.machine import cache_folder

log = logging.getLogger(__name__)

Function = Callable[..., Any]

_MOST_GRAPHS = 128
"""The most graphs of one function. It has several: with gradients and without, with a mask and without, and so on."""
_MOST_GRAPHS_BY_LENGTH = 16
"""The recompile limit where each sequence length needs a graph of its own. Past it, compiling counts as failed."""

_paused = ContextVar("paused", default=False)


class Compiler:
    """A switch that runs functions compiled while it is `enabled`.

    The first failure warns, and leaves the plain path on.

    A policy and its copies share one compiler, so that they all leave the compiled path together.
    """

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        self.captures = enabled
        """Whether CUDA graphs are captured. They can fail where compiling works."""
        self.any_length = True
        """Whether one graph serves any number of tokens. Otherwise only the number of rows may vary in it."""
        self._compiled: dict[Function, Function] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiler":
        return self

    def call(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        return self.run(function, lambda chosen: chosen(*args, **kwargs))

    def run(self, function: Function, caller: Callable[[Function], Any]) -> Any:
        """Give `caller` the compiled `function`, or the plain one if that fails."""
        if not self.enabled or _paused.get():
            return caller(function)
        try:
            return caller(self._compile(function))
        except Exception as error:
            inner = getattr(error, "inner_exception", error)  # torch wraps what its back end raised
            if is_out_of_memory(inner):
                raise inner from None
            cause = f"{type(inner).__name__}: {first_line(inner)[:200]}"
        result = caller(function)  # If this raises too, compiling was not at fault.
        if self.enabled:
            self.enabled = self.captures = False
            log.warning(
                f"compiling failed, so the run goes on without it, more slowly ({cause}). Compiling needs a C++ "
                "compiler and Python's headers. Set policy.compile=false to skip it."
            )
        return result

    def _compile(self, function: Function) -> Function:
        """Return the compiled form of a function.

        A method is compiled unbound, so that all the layers of one class share their graphs.
        """
        bound_to = [function.__self__] if inspect.ismethod(function) else []
        unbound = function.__func__ if inspect.ismethod(function) else function
        if unbound not in self._compiled:
            _keep_cache_between_runs()
            self._compiled[unbound] = torch.compile(unbound, fullgraph=True, dynamic=None if self.any_length else False)

        settings = {
            "recompile_limit": _MOST_GRAPHS if self.any_length else _MOST_GRAPHS_BY_LENGTH,
            # By default nothing in a sharded layer is checked, not even whether its adapters are switched off.
            "skip_fsdp_guards": False,
        }

        def compiled(*args: Any, **kwargs: Any) -> Any:
            self._mark_sizes_dynamic(tree_leaves((args, kwargs)))
            # The backward pass is compiled at once, while a failure can still be caught.
            with (
                no_autocast_cache(),
                torch._dynamo.config.patch(settings),
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            ):
                return self._compiled[unbound](*bound_to, *args, **kwargs)

        return compiled

    def _mark_sizes_dynamic(self, arguments: list[Any]) -> None:
        """Let one graph serve any number of rows and tokens. The last dimension of real numbers is a fixed width."""
        for tensor in arguments:
            if isinstance(tensor, Tensor) and not isinstance(tensor, torch.nn.Parameter):
                dims = list(range(tensor.dim() - 1 if tensor.is_floating_point() else tensor.dim()))
                torch._dynamo.maybe_mark_dynamic(tensor, dims if self.any_length else dims[:1])


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run plain code in this thread, for calls that would need a new graph each time."""
    token = _paused.set(True)
    try:
        yield
    finally:
        _paused.reset(token)


@contextmanager
def no_autocast_cache() -> Iterator[None]:
    """Turn off autocast's cache of cast weights.

    A CUDA graph must cast its weights itself, since a cached cast would be freed, or outdated by new weights. Every
    compiled call does the same, or else it would be compiled once for inside a graph and once for outside.
    """
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _keep_cache_between_runs() -> None:
    """Keep compiled kernels in the user's cache folder.

    torch's own cache is in the temporary folder, which a reboot or a new container empties.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):  # torch sets it to its default
        folder = cache_folder() / "compiled"
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
