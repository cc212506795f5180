"""What lets torch's CUDA build, and the code that Inductor generates, run on fake tensors.

These are private parts of torch, so a new version may need changes here.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import torch
import triton
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _foreach_utils
from triton.backends.compiler import GPUTarget


def apply(card, launch):
    """`launch` is given each of Inductor's kernels, with its arguments, in place of the card."""
    _patch_tensors()
    _patch_inductor(card, launch)
    # A dispatch mode belongs to one thread.
    torch.autograd.set_multithreading_enabled(False)
    ThreadPoolExecutor.submit = _run_at_once


def _patch_tensors():
    fake_tensor.init_gpu_context = lambda device: None
    fake_tensor.FakeTensorMode.avoid_device_init = True
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device="cuda") shows as a copy
    torch.Tensor.pin_memory = lambda tensor: tensor
    FakeTensor.data_ptr = lambda tensor: tensor.storage_offset() * tensor.itemsize
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    FakeTensor.__deepcopy__ = lambda tensor, memo: _in_place_of(tensor, tensor.detach().clone())
    _foreach_utils._foreach_supported_types.append(FakeTensor)  # or else clipping takes each gradient by itself
    torch.nn.Module._apply = _replace_tensors


def _patch_inductor(card, launch):
    def empty(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device=0)

    def reinterpreted(tensor, size, stride, offset=0):
        return tensor.as_strided(size, stride, tensor.storage_offset() + offset).detach()

    guards = torch._C._dynamo.guards
    guards._empty_strided_cuda, guards._reinterpret_tensor = empty, reinterpreted
    guards.copy_if_misaligned = lambda tensor: tensor.clone() if tensor.data_ptr() % 16 else tensor
    guards.assert_alignment = lambda *args: None
    CachingAutotuner.precompile = lambda *args, **kwargs: None
    CachingAutotuner.run = lambda kernel, *args, stream, **kwargs: launch(kernel, args)
    triton_helpers.set_driver_to_gpu = lambda: None
    target = GPUTarget("cuda", 10 * card.major + card.minor, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))

    settings = torch._inductor.config
    settings.shape_padding = settings.joint_graph_constant_folding = False  # These run kernels while they compile.
    settings.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    settings.use_static_cuda_launcher = False
    settings.compile_threads = 1


def _run_at_once(executor, function, *args, **kwargs):
    future = Future()
    future.set_result(function(*args, **kwargs))
    return future


def _in_place_of(old, new):
    is_new_weight = isinstance(old, torch.nn.Parameter) and new is not old
    return torch.nn.Parameter(new, old.requires_grad) if is_new_weight else new


@torch.no_grad()
def _replace_tensors(root, change, recurse=True):
    """torch's own `Module._apply` cannot turn a real parameter into a fake one in place."""
    changed = {None: None}
    for module in root.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor not in changed:
                    changed[tensor] = _in_place_of(tensor, change(tensor))
                table[name] = changed[tensor]
    return root
