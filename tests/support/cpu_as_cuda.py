"""Real CPU tensors that answer to `cuda`, and keep its rules on mixing devices and on what a graph may capture.

Whole runs take a few seconds on it. A broken rule is noted in `faults`, with its place, and the run goes on.
"""

import threading
import traceback
from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

import cpu_graphs
from triga.compilation import graphs
from triga.device import Compute
from triga.workers import session

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_PLAIN = {"__len__", "dim", "size", "numel", "untyped_storage", "__hash__", "device", "_parse_to"}
_SHAPE_ONLY = {"expand_as", "view_as", "reshape_as", "__set__"}
_MAY_MIX = _SHAPE_ONLY | {"copy_", "set_", "is_set_to", "_has_compatible_shallow_copy_type", "tensor_split"}
_MAY_MIX |= {"backward", "grad", "_fused_adamw_", "_fused_adam_", "_foreach_sub_", "_foreach_add_"}
_READS = {"item", "tolist", "equal", "__bool__", "__int__", "__float__", "__index__"}
_READS |= {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def _put_on_gpu(tensor):
    tensor.untyped_storage().is_on_gpu = True
    return tensor


def _means_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    is_nested = isinstance(value, list | tuple) and value and not isinstance(value[0], float)
    return [tensor for part in value for tensor in _tensors_in(part)] if is_nested else []


class CudaRules(TorchFunctionMode):
    """Each thread enters one of its own."""

    def __init__(self, faults, thread):
        super().__init__()
        self._faults, self._thread = faults, thread

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in _PLAIN:
            return function(*args, **kwargs)
        if name == "__get__":
            return self._attribute(function, args[0])
        if name == "pin_memory":
            self._forbid("pins a GPU's tensor", is_on_gpu(args[0]))
            return args[0].clone()
        if name in ("to", "cpu", "cuda") or (name == "as_tensor" and isinstance(args[0], Tensor)):
            return self._move(name, args[0], args[1:], kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self._index(function, *args)
        if name in ("numpy", "__array__") and is_on_gpu(args[0]):
            self._forbid("gives a GPU's tensor to NumPy")
            return args[0].detach().clone().numpy()
        return self._operation(function, name, args, kwargs)

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cuda", "is_cpu", "grad") or not is_on_gpu(tensor):
            return value
        if name == "grad":
            return value if value is None else _put_on_gpu(value)
        return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]

    def _move(self, name, tensor, args, kwargs):
        must_copy = kwargs.pop("copy", False)
        if name == "to" and args and isinstance(args[0], Tensor):
            device, dtype = CUDA if is_on_gpu(args[0]) else args[0].device, args[0].dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        else:
            device, dtype = {"cpu": CPU, "cuda": CUDA}.get(name, kwargs.get("device")), kwargs.get("dtype")
        if device is not None and torch.device(device).type == "meta":
            return tensor.to("meta", dtype)
        ends_on_gpu = is_on_gpu(tensor) if device is None else _means_gpu(device)
        crosses = ends_on_gpu != is_on_gpu(tensor)
        self._forbid_in_capture("copies between the host and the GPU", crosses)
        moved = tensor.to(dtype=dtype or tensor.dtype, copy=must_copy or crosses)
        return _put_on_gpu(moved) if ends_on_gpu else moved

    def _index(self, function, tensor, index, *value):
        indices = _tensors_in(index)
        has_list = any(isinstance(part, list) for part in (index if isinstance(index, tuple) else (index,)))
        is_advanced = has_list or any(each.dim() for each in indices)
        if is_on_gpu(tensor):
            waits = any(each.dtype == torch.bool or is_on_gpu(each) != bool(each.dim()) for each in indices)
            self._forbid_in_capture("indexes by a mask, or with the host's help", waits or has_list)
        else:
            is_by_gpu = any(is_on_gpu(each) and (each.dim() or each.dtype == torch.bool) for each in indices)
            self._forbid("indexes the host's tensor with the GPU's", is_by_gpu)
        if value and isinstance(value[0], Tensor):
            crosses = is_on_gpu(value[0]) != is_on_gpu(tensor)
            self._forbid("scatters across devices", crosses and is_advanced and value[0].dim())
            self._forbid_in_capture("assigns across devices", crosses)
        elif value:
            self._forbid_in_capture("scatters a number from the host", is_advanced and is_on_gpu(tensor))
        result = function(tensor, index, *value)
        return _put_on_gpu(result) if result is not None and is_on_gpu(tensor) else result

    def _operation(self, function, name, args, kwargs):
        inputs = _tensors_in([*args, kwargs]) if not args or not isinstance(args[0], float) else _tensors_in(args[1:])
        on_host = [tensor for tensor in inputs if not is_on_gpu(tensor) and not tensor.is_meta]
        runs_on_gpu = any(map(is_on_gpu, inputs))
        if runs_on_gpu:
            takes_scalars = name not in ("stack", "cat")
            mixes = any(tensor.dim() or not takes_scalars for tensor in on_host)
            self._forbid(f"mixes devices in {name}", mixes and name not in _MAY_MIX)
            self._forbid_in_capture(f"reads the GPU in {name}", name in _READS or (name == "copy_" and on_host))
        if (device := kwargs.get("device")) is not None:
            runs_on_gpu = _means_gpu(device)
            kwargs["device"] = CPU if runs_on_gpu else device
        elif name.startswith("new_"):
            runs_on_gpu = is_on_gpu(args[0])
        if runs_on_gpu:
            self._forbid_in_capture("makes a tensor on the host", name in ("tensor", "as_tensor", "new_tensor"))
            self._forbid("draws on the GPU with the host's generator", kwargs.get("generator") is not None)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        result = function(*args, **kwargs)
        if runs_on_gpu and name not in _SHAPE_ONLY:
            for tensor in _tensors_in(result):
                if not any(tensor is given for given in inputs):
                    _put_on_gpu(tensor)
        return result

    def _forbid(self, what, happens=True):
        if happens:
            frames = [frame for frame in traceback.extract_stack() if "/triga" in frame.filename]
            self._faults[f"{what}: {' < '.join(f'{f.filename}:{f.lineno}' for f in frames[:-3:-1])}"] += 1

    def _forbid_in_capture(self, what, happens):
        self._forbid(f"a captured function {what}", happens and getattr(self._thread, "is_capturing", False))


class CpuAsCuda:
    """Inside it, Triga finds one GPU. Nothing is compiled, and what would be a graph's replay is run and watched."""

    def __init__(self, monkeypatch):
        self.faults, self.replays, self.training_captures = Counter(), 0, 0
        self._thread = threading.local()
        self._rules = CudaRules(self.faults, self._thread)
        run = threading.Thread.run

        def run_under_rules(thread):
            with CudaRules(self.faults, self._thread):
                run(thread)

        def recompute_under_rules(function, *args):  # A mode is off inside `backward`, which it is itself handling.
            with CudaRules(self.faults, self._thread):
                return function(*args)

        def watched(function):
            self._thread.is_capturing = True
            try:
                return function()
            finally:
                self._thread.is_capturing = False

        def replay(_, key, device, function):
            self.replays += 1
            return watched(function)

        def capture_training_pass(function, pool):
            self.training_captures += 1
            return cpu_graphs.capture(lambda: watched(function))

        def detect(precision, *, gpu):
            return Compute(CUDA if gpu else CPU, getattr(torch, "bfloat16" if precision == "auto" else precision))

        members = {
            "detect": staticmethod(detect),
            "name": "a CPU as a GPU",
            "autocast": lambda own: torch.autocast("cpu", own.dtype, enabled=own.dtype != torch.float32),
            "release": lambda own: None,
            "synchronize": lambda own: None,
            "free_bytes": lambda own: 10**9,
            "peak_growth": lambda own, work: work() or 4 * 10**8,
        }
        for name, member in members.items():
            monkeypatch.setattr(Compute, name, member)
        monkeypatch.setattr(threading.Thread, "run", run_under_rules)
        monkeypatch.setattr(checkpoint, "_run_fn_with_dynamo_disabled", recompute_under_rules)
        monkeypatch.setattr(graphs.Graphs, "replay", replay)
        monkeypatch.setattr(graphs, "capture_graph", capture_training_pass)
        monkeypatch.setattr(session, "gpu_count", lambda: 1)
        monkeypatch.setattr(torch, "compile", lambda function, **options: function)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))

    def __enter__(self):
        self._rules.__enter__()
        return self

    def __exit__(self, *error):
        self._rules.__exit__(*error)
