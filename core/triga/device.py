"""Every call that depends on the kind of device."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Compute:
    """Where a model runs, and the precision of its arithmetic. Trainable weights stay float32."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def detect(cls, precision: str) -> "Compute":
        cuda = torch.cuda.is_available()
        if precision == "auto":
            native = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bfloat16" if native else "float32"
        device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        return cls(device, getattr(torch, precision))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def release(self) -> None:
        """Give cached memory back to the device."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def cpu_count() -> int:
    """The cores that this process may use, by its affinity mask and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores
