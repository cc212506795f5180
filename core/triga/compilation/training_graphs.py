"""CUDA graphs for a trainer: one for a micro-batch's forward pass through the network, and one for its backward pass.

The loss between them stays plain code. The backward graph adds into gradients that keep their addresses, so a
parameter that the loss does not reach has a gradient of zero, as it does under FSDP.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from triga.compilation import graphs
from triga.compilation.compiler import Function, no_autocast_cache
from triga.device import Compute, full_precision

T = TypeVar("T")

_MOST_SHAPES = 32

_offered: ContextVar["TrainingGraphs | None"] = ContextVar("offered", default=None)


def replayable(function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, by a replay if the trainer offers graphs for this micro-batch.

    `Policy.score` and `frozen_features` call it with their networks. The function must keep a graph's rules, and return
    tensors of real numbers. Gradients reach the parameters, and not the arguments.
    """
    offered = _offered.get()
    if offered is None:
        return function(*arguments)
    if torch.is_grad_enabled():
        _offered.set(None)  # A further replay would overwrite what this one keeps for its backward pass.
    return offered.call(function, *arguments)


class TrainingGraphs:
    """The captured passes of one policy, which share a pool of at most `room_bytes`.

    A set of shapes runs plainly the first time, which compiles and tunes its kernels, and is captured the second.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], compute: Compute, room_bytes: float) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._compute, self._room_bytes = compute, room_bytes
        self._most_shapes = _MOST_SHAPES
        self._seen: set[Hashable] = set()
        self._passes: dict[Hashable, _CapturedPass] = {}
        self._gradients: list[Tensor] = []
        self._held_bytes = 0
        self.replays = 0
        self.has_failed = False
        """Whether a capture has failed, after which no other is tried."""

    @property
    def is_used(self) -> bool:
        """Whether the policy has called `replayable`."""
        return bool(self._seen)

    @contextmanager
    def offered(self) -> Iterator[None]:
        """Let `replayable` use the graphs for one micro-batch. Its backward pass must come before the next one."""
        token = _offered.set(self)
        try:
            yield
        finally:
            _offered.reset(token)

    def clear(self) -> None:
        """Free the graphs. Call it before the weights move."""
        self._seen.clear()
        self._passes.clear()
        self._gradients = []
        self._held_bytes = 0

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        key = graphs.signature(function, arguments), torch.is_grad_enabled()
        has_room = len(self._passes) < self._most_shapes
        if key in self._seen and key not in self._passes and has_room:
            self._capture(key, function, arguments)
        if self._gradients and torch.is_grad_enabled():  # A plain pass adds into them too, or there would be two sets.
            self._attach_gradients()
        if key in self._passes:
            self.replays += 1
            return self._passes[key].replay(arguments)
        if not has_room:
            return function(*arguments)
        self._seen.add(key)
        return function(*graphs.copy_of(arguments))  # With other strides, the capture would have to compile again.

    def _capture(self, key: Hashable, function: Function, arguments: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            self._gradients = self._gradients or [_gradient_of(parameter) for parameter in self._parameters]
            self._attach_gradients()
        free_before = self._compute.free_bytes() or 0
        pool = next((each.forward.pool() for each in self._passes.values()), None)
        try:
            self._passes[key] = _CapturedPass(function, arguments, pool)
        except RuntimeError as error:
            graphs.warn_of_failed_capture(error)
            self.has_failed = True
            self._start_over(most_shapes=0)
            return
        self._held_bytes += free_before - (self._compute.free_bytes() or 0)
        if self._held_bytes > self._room_bytes:  # A pool gives its memory back only when all its graphs are gone.
            self._start_over(most_shapes=len(self._passes) - 1)

    def _start_over(self, most_shapes: int) -> None:
        self._most_shapes = most_shapes
        self.clear()
        self._compute.release()

    def _attach_gradients(self) -> None:
        """Give each parameter the gradient that the graphs add into. An optimiser's step has taken it away."""
        spent = []
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            if parameter.grad is None:
                spent.append(gradient)
            elif parameter.grad is not gradient:
                gradient.copy_(parameter.grad)
            parameter.grad = gradient
        if spent:
            torch._foreach_zero_(spent)


def _gradient_of(parameter: nn.Parameter) -> Tensor:
    return torch.empty_like(parameter) if parameter.grad is None else parameter.grad


class _CapturedPass:
    """A function's graphs for one set of shapes, and the tensors that they read and write.

    If gradients are disabled, there is only the forward graph.
    """

    def __init__(self, function: Function, arguments: tuple[Any, ...], pool: Any) -> None:
        self._arguments = graphs.copy_of(arguments)
        has_gradient = torch.is_grad_enabled()
        differentiable: list[Tensor] = []

        def forward() -> list[Tensor]:
            with torch.set_grad_enabled(has_gradient), no_autocast_cache():
                outputs, self._structure = tree_flatten(function(*self._arguments))
                differentiable[:] = outputs
            return [output.detach().contiguous() for output in outputs]

        def backward() -> None:
            reached = [
                pair for pair in zip(differentiable, self.output_gradients, strict=True) if pair[0].requires_grad
            ]
            differentiable.clear()
            with full_precision():
                torch.autograd.backward([output for output, _ in reached], [gradient for _, gradient in reached])

        self.forward, self.outputs = graphs.capture(forward, pool)
        if has_gradient:
            self.output_gradients = [torch.zeros_like(output) for output in self.outputs]
            self.backward, _ = graphs.capture(backward, self.forward.pool())

    def replay(self, arguments: tuple[Any, ...]) -> Any:
        graphs.copy_into(self._arguments, arguments)
        needs_gradient = torch.empty(0, device=self.outputs[0].device, requires_grad=True)
        return tree_unflatten(_Replay.apply(self, needs_gradient), self._structure)


class _Replay(torch.autograd.Function):
    """Stands for a whole captured pass in autograd. It has one input, so that autograd calls its `backward`."""

    @staticmethod
    def forward(ctx: Any, captured: _CapturedPass, needs_gradient: Tensor) -> tuple[Tensor, ...]:
        ctx.captured = captured
        captured.forward.replay()
        return tuple(output.clone() for output in captured.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        captured, ctx.captured = ctx.captured, None
        if captured is None:
            raise RuntimeError("a CUDA graph's pass has only one backward pass. Set policy.compile=false.")
        graphs.copy_into(captured.output_gradients, gradients)
        captured.backward.replay()
        return None, None
