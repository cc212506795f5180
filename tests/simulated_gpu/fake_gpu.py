"""A GPU that is not there. Tensors on `cuda` are fake, those on the host are real, and kernels are counted.

Small tensors of whole numbers keep their values, so that lengths and indices steer the host as they would. Any other
reads as zeros.
"""

import math
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_patches
from triga.compilation import compiler, graphs
from triga.device import Compute

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "sym_", "is_", "device", "lift_fresh", "resize_")
_GATHERS = ("index", "embedding", "gather", "index_select")
_SCATTERS = ("index_put_", "_index_put_impl_", "index_copy_", "index_add_", "index_fill_")
_SMALL_BYTES = 2**20


class CaptureError(Exception):
    """A captured function did what a CUDA graph cannot record."""


class FakeGPU(TorchDispatchMode):
    unwritten_byte = 0

    def __init__(self, card):
        super().__init__()
        self.card, self.is_capturing = card, False
        self.totals = Counter()
        """The `launches` by the host, the `kernels` that those ran, and the `bytes` that they read and wrote."""
        self.waits = Counter()
        """The lines at which the host has waited for the GPU."""
        self.kernels = {}
        """Inductor's kernels, by their source."""
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        torch_patches.apply(card, self.launch)
        graphs.capture_graph = self.capture
        Compute.free_bytes = Compute.release = lambda compute: None
        compiler.is_out_of_memory = lambda error: True  # so that a failure to compile is raised, and not got round

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def keeps_values(self, tensor):
        return not tensor.is_floating_point() and tensor.untyped_storage().nbytes() <= _SMALL_BYTES

    def values(self, tensor):
        """Return a host tensor with a fake one's values. If those are kept, it has the same strides and aliases."""
        if not self.keeps_values(tensor):
            return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        storage = tensor.untyped_storage()
        if not hasattr(storage, "host"):
            storage.host = torch.full((storage.nbytes(),), self.unwritten_byte, dtype=torch.uint8).untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(storage.host, *layout)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = _tensors_in((args, kwargs))
        on_gpu = [tensor for tensor in tensors if isinstance(tensor, FakeTensor)]
        target = torch.device(kwargs["device"]).type if kwargs.get("device") else None
        if operator is torch.ops.prim.device.default or not (on_gpu or target == "cuda"):
            return operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        is_download = (name, target) == ("_to_copy", "cpu") or (name == "copy_" and not isinstance(args[0], FakeTensor))
        if is_download or torch.Tag.data_dependent_output in operator.tags:
            self._wait(f"reads the GPU, in {name}")
            return self._on_host(operator, args, kwargs)
        if name == "grouped_mm" and (self.card.major, args[0].dtype) != (9, torch.bfloat16):
            self._wait("reads the experts' offsets")  # in torch's `_grouped_mm_fallback`
        on_host = [tensor for tensor in tensors if not isinstance(tensor, FakeTensor) and not tensor.is_meta]
        is_upload = _is_kernel(operator) and any(t.dim() or name in ("_to_copy", *_SCATTERS) for t in on_host)
        if is_upload and (self.is_capturing or not kwargs.get("non_blocking")):
            self._wait(f"copies from the host, in {name}")
        result = self._execute(operator, args, kwargs)
        if _is_kernel(operator):
            self._count(_bytes_moved(name, [t for t in on_gpu if t is not kwargs.get("out")], _tensors_in(result)))
        return result

    def _execute(self, operator, args, kwargs):
        computed = None
        try:
            with self._fake_mode:
                result = operator(*args, **kwargs)
        except DynamicOutputShapeException:
            self._wait(f"needs a shape that depends on data, in {operator}")
            computed = self._on_host(operator, args, kwargs)
            with self._fake_mode:
                result = tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=0), computed)
        written = _tensors_in(args[0] if result is None else result)
        is_kept = all(isinstance(tensor, FakeTensor) and self.keeps_values(tensor) for tensor in written)
        if self.is_capturing or not (_is_kernel(operator) and is_kept):
            return result
        computed = self._on_host(operator, args, kwargs) if computed is None else computed
        for fake, real in zip(_tensors_in(result), _tensors_in(computed), strict=True):
            if self.values(fake).data_ptr() != real.data_ptr():
                self.values(fake).copy_(real)
        return result

    def _on_host(self, operator, args, kwargs):
        kwargs = kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        args, kwargs = tree_map_only(FakeTensor, self.values, (args, kwargs))
        return operator(*args, **kwargs)

    def launch(self, kernel, args):
        self.kernels[kernel.fn.src] = kernel
        named = dict(zip(kernel.fn.arg_names, args, strict=False))
        sizes = [size for name, size in named.items() if name.endswith("numel")]
        points = math.prod(sizes) if "xnumel" in named else math.inf
        tensors = {name: tensor for name, tensor in named.items() if isinstance(tensor, torch.Tensor)}
        passes = {name: 2 if name.startswith("in_out") else 1 for name in tensors}
        self._count(sum(passes[name] * min(_bytes(t), points * t.itemsize) for name, t in tensors.items()))

    def capture(self, function, pool):
        with self._counting_apart(), self._capturing():
            outputs = function()

        def replay():
            with self._counting_apart() as inside:
                for old, new in zip(_tensors_in(outputs), _tensors_in(function()), strict=True):
                    old.copy_(new)
            self.totals.update({**inside, "launches": 1})

        return SimpleNamespace(replay=replay, pool=lambda: None), outputs

    @contextmanager
    def _counting_apart(self):
        outer, self.totals = self.totals, Counter()
        try:
            yield self.totals
        finally:
            self.totals = outer

    @contextmanager
    def _capturing(self):
        self.is_capturing = True
        try:
            with torch.compiler.set_stance("fail_on_recompile"):  # A new kernel would be autotuned, which waits.
                yield
        except RuntimeError as error:  # Triga would go on without graphs.
            raise CaptureError(str(error)) from error
        finally:
            self.is_capturing = False

    def _count(self, moved_bytes):
        self.totals.update(launches=1, kernels=1, bytes=moved_bytes)

    def _wait(self, what):
        frames = [frame for frame in traceback.extract_stack() if "/triga" in frame.filename]
        place = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-3:-1])
        if self.is_capturing:
            raise CaptureError(f"{place} {what}")
        self.waits[f"{place} {what}"] += 1


def _tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_kernel(operator):
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return not (is_view or operator.__name__.startswith(_NO_KERNEL))


def _bytes_moved(name, inputs, outputs):
    if name in _GATHERS:
        inputs = outputs
    elif name in _SCATTERS:
        inputs = outputs = inputs[1:]
    elif name in ("copy_", "fill_", "zero_") or name.endswith("_like") or name.startswith("new_"):
        inputs = inputs[1:]
    return sum(map(_bytes, inputs + outputs))


def _bytes(tensor):
    return tensor.itemsize * math.prod(
        size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride
    )
