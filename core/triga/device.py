"""Every call that depends on the kind of device."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils._pytree import tree_map_only

from triga_envs import UserError
from triga_envs.machine import gpu_count

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compute:
    """Where a model runs, and the precision of its arithmetic. Trainable weights stay float32."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def detect(cls, precision: str, *, gpu: bool) -> "Compute":
        """With `gpu`, the first that is visible. A GPU that a cluster declares and does not have gives the CPU."""
        cuda = gpu and torch.cuda.is_available()
        if gpu and not cuda and gpu_count():
            raise UserError(
                f"this machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build that "
                "suits the driver, or hide the GPU with CUDA_VISIBLE_DEVICES=."
            )
        if precision == "auto":
            native = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bfloat16" if native else "float32"
        device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        return cls(device, getattr(torch, precision))

    def describe(self) -> str:
        if self.device.type != "cuda":
            return f"the CPU in {self.dtype}, with {torch.get_num_threads()} threads"
        gpu = torch.cuda.get_device_properties(self.device)
        return f"{gpu.name} in {self.dtype}, UUID {gpu.uuid}"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def release(self) -> None:
        """Give cached memory back to the device."""
        if self.device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def allow_lending(self) -> None:
        """Before any allocation. Sharing an expandable segment takes a system call that containers usually forbid."""
        settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        if self.device.type == "cuda" and "expandable_segments:True" in settings:
            log.warning("expandable_segments is turned off in the trainer, which shares its memory by CUDA IPC.")
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")

    def join_ranks(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        """Make the default process group. Tensors that are offloaded to the host need gloo beside NCCL."""
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


@contextmanager
def full_precision() -> Iterator[None]:
    """Inside `Compute.autocast`, for arithmetic that must not be narrowed."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy that the host does not wait for. A plain one would wait for all the device's queued work."""
    kind = torch.device(device).type
    if tensor.device.type != "cpu" or kind == "cpu":
        return tensor.to(device)
    return (tensor.pin_memory() if kind == "cuda" else tensor).to(device, non_blocking=True)


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled, for calls without gradients. On a GPU each set of shapes becomes a CUDA graph, which is one launch."""
    compiled = torch.compile(function, mode="reduce-overhead")

    def call(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(Tensor, Tensor.clone, compiled(*args, **kwargs))  # the next replay overwrites its outputs

    return call


def side_group(device: torch.device, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """A group for collectives on `device`, whose members need not share a default process group."""
    if device.type != "cuda":
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def lend(tensor: Tensor) -> Callable[[], Tensor]:
    """A function to pickle and call once in another process on the same device. A GPU's memory is not copied."""
    if not tensor.is_cuda:
        return lambda: tensor
    rebuild, handle = reduce_tensor(tensor)
    return partial(rebuild, *handle)


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def unmap(tensor: Tensor) -> None:
    """Give a tensor that is mapped from a file its own memory, which can be freed, and is aligned like any other.

    Alignment changes how a CPU's matrix products round.
    """
    if not tensor.untyped_storage().resizable():
        tensor.data = tensor.detach().clone()


class Parking:
    """Moves tensors' bytes to host memory and back, beneath the tensors, so that every view and tie survives.

    A CPU's tensors are parked like a GPU's, and are as unusable meanwhile.
    """

    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self._parked: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def park(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.device != self._compute.device:
                continue
            unmap(tensor)
            if size := (storage := tensor.untyped_storage()).nbytes():
                self._parked.append((storage, torch.UntypedStorage(size).copy_(storage)))
                storage.resize_(0)
        self._compute.release()

    def unpark(self) -> None:
        while self._parked:
            storage, copy = self._parked.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
