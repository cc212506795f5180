"""A fake GPU that keeps every value, and runs Inductor's kernels in Triton's interpreter.

Its memory starts as NaN, and each load and store is checked for its bounds. It needs TRITON_INTERPRET=1.
"""

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fake_gpu import FakeGPU


class OutOfBounds(Exception):
    pass


class InterpretedGPU(FakeGPU):
    unwritten_byte = 255

    def __init__(self, card):
        super().__init__(card)
        self._buffers = []
        for name, mask_index in (("create_masked_load", 0), ("create_masked_store", 1)):
            setattr(InterpreterBuilder, name, self._with_bounds(getattr(InterpreterBuilder, name), mask_index))
        _complete_interpreter()
        for kernel in ("flash", "mem_efficient", "cudnn"):  # These are not Triton's, and the host has none like them.
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(False)

    def keeps_values(self, tensor):
        return True

    def launch(self, kernel, args):
        if self.is_capturing:
            return
        with _disable_current_modes(), np.errstate(all="ignore"):
            args = tree_map_only(FakeTensor, self.values, args)
            storages = [each.untyped_storage() for each in args if isinstance(each, torch.Tensor)]
            self._buffers = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
            config = kernel.configs[0]
            args, grid = kernel._interpret_args_grid(args, config)
            kernel.fn[grid](*args, **config.kwargs)

    def _with_bounds(self, access, mask_index):
        def checked(builder, pointers, *args):
            used = pointers.data[np.broadcast_to(args[mask_index].data, pointers.data.shape).astype(bool)]
            if used.size and not any(start <= used.min() and used.max() < end for start, end in self._buffers):
                raise OutOfBounds("a kernel reaches outside its buffers")
            return access(builder, pointers, *args)

        return checked


def _complete_interpreter():
    """Give the interpreter what Inductor's kernels use and it lacks."""

    def elementwise(function):
        return lambda x: tl.tensor(TensorHandle(function(x.handle.data), x.handle.dtype), x.type)

    def check(builder, condition, message):
        if not condition.data.all():
            raise OutOfBounds(message)

    for name, function in {"exp": np.exp, "tanh": np.tanh, "rsqrt": lambda x: 1 / np.sqrt(x)}.items():
        setattr(triton_helpers.libdevice, name, elementwise(function))
    triton_helpers.max2 = lambda x, dim: tl.max(x, dim)  # Its own takes a Python call for each element.
    InterpreterBuilder.create_assert = check
