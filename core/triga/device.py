"""Every call that depends on the kind of device."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from triga_envs import UserError
from triga_envs.machine import WHOLE_GPU, gpu_count, without_expandable_segments

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Compute:
    """Where a model runs, and the precision of its arithmetic. Trainable weights stay float32."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def detect(cls, precision: str, *, gpu: bool) -> "Compute":
        """Choose the device and the precision. With `gpu` it is the first visible GPU, or the CPU if there is none."""
        cuda = gpu and torch.cuda.is_available()
        if gpu and not cuda and gpu_count():
            raise UserError(
                f"this machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build that "
                "suits the driver, or hide the GPU with CUDA_VISIBLE_DEVICES=."
            )
        if precision == "auto":
            native = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bfloat16" if native else "float32"
        if cuda and precision == "float32":
            torch.backends.cudnn.allow_tf32 = False  # By default a convolution keeps only 10 bits.
        device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        return cls(device, getattr(torch, precision))

    @property
    def name(self) -> str:
        """The kind of GPU, or a CPU's instruction set."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"CPU with {torch.backends.cpu.get_cpu_capability()}"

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
            with WHOLE_GPU:
                torch.cuda.ipc_collect()
                torch.cuda.empty_cache()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            with WHOLE_GPU:
                torch.cuda.synchronize(self.device)

    def free_bytes(self) -> int | None:
        """Return the GPU memory that this process can still allocate, or None on a CPU."""
        if self.device.type != "cuda":
            return None
        self.release()
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(torch.cuda.get_per_process_memory_fraction(self.device) * total)
        return min(free, allowed - torch.cuda.memory_reserved(self.device))

    def peak_growth(self, work: Callable[[], object]) -> int:
        """Run `work`, and return how far it raised the GPU memory that tensors take, at most."""
        self.release()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device) - before

    def allow_ipc(self) -> None:
        """Make this process's GPU memory shareable by CUDA IPC. Call it before anything is allocated.

        Sharing an expandable segment takes a system call that containers usually forbid.
        """
        changed = without_expandable_segments()
        os.environ.update(changed)  # for the processes that an engine starts
        if changed and self.device.type == "cuda":
            log.warning("expandable_segments is turned off in the workers that share their memory by CUDA IPC.")
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")

    def join_ranks(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        """Make the default process group. Tensors that are offloaded to the host need gloo beside NCCL."""
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn mixed precision off, for arithmetic inside `Compute.autocast` that must stay in float32."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy a tensor to a device without making the host wait. A plain copy would wait for all the queued work."""
    kind = torch.device(device).type
    if tensor.device.type != "cpu" or kind == "cpu":
        return tensor.to(device)
    return (tensor.pin_memory() if kind == "cuda" else tensor).to(device, non_blocking=True)


def rounded(tensor: Tensor) -> Tensor:
    """Cast a tensor as autocast would, so that several products which read it share one cast."""
    kind = tensor.device.type
    is_mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return tensor.to(torch.get_autocast_dtype(kind)) if is_mixed else tensor


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graph(function: Callable[[], T], pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    """Record a function's kernels without running them. Each replay fills the outputs that are returned here."""
    graph = torch.cuda.CUDAGraph()
    # A parameter's node in autograd keeps the stream of an earlier pass for as long as anything refers to that pass.
    torch.autograd.graph.set_override_stale_capture_stream(True)
    # The outer context restores the stream, which a failed capture does not. Other threads may use the GPU meanwhile.
    with (
        WHOLE_GPU,
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
    ):
        outputs = function()
    return graph, outputs


def side_group(device: torch.device, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a group for collectives on `device`, whose members need not share a default process group."""
    if device.type != "cuda":
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def ipc_handle(tensor: Tensor) -> Callable[[], Tensor]:
    """Return a function to pickle and call once in another process on the same device. A GPU's memory is not copied."""
    if not tensor.is_cuda:
        return lambda: tensor
    rebuild, handle = reduce_tensor(tensor)
    return partial(rebuild, *handle)


def unmap(tensor: Tensor) -> None:
    """Give a tensor that is mapped from a file its own memory, which can be freed, and is aligned like any other.

    Alignment changes how a CPU's matrix products round.
    """
    if not tensor.untyped_storage().resizable():
        tensor.data = tensor.detach().clone()
