"""A step's `perf/` metrics: its rates, its share of the GPUs' arithmetic, its peak memory, and what it compiled."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
}
"""NVIDIA's figures for dense 16-bit products, by a part of the GPU's name. The first that matches is taken."""

_captures = 0


class Usage(NamedTuple):
    """What one process has used."""

    process: tuple[str, int]
    compilations: int
    """Compiled graphs and captured CUDA graphs, since the process began."""
    peak_bytes: int
    """The most GPU memory that its tensors took, since the last reading."""
    peak_flops: float | None
    """The peak floating-point operations a second of the worker's GPU, or None if that is unknown."""


def count_capture() -> None:
    global _captures
    _captures += 1


def read_usage(worker: object = None) -> Usage:
    """Read this process's counters. It has the form of a call to a worker, whose object it does not need."""
    dynamo = sys.modules.get("torch._dynamo.utils")  # slow to import, and then nothing was compiled
    compilations = _captures + (dynamo.counters["stats"]["unique_graphs"] if dynamo else 0)
    process = (socket.gethostname(), os.getpid())
    if not torch.cuda.is_initialized():
        return Usage(process, compilations, 0, None)
    peak_bytes = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    name = torch.cuda.get_device_name()
    peak_flops = next((tflops * 1e12 for part, tflops in _PEAK_TFLOPS.items() if part in name), None)
    return Usage(process, compilations, peak_bytes, peak_flops)


class Meter:
    """A meter that turns the workers' counters into metrics. `start` is a reading from before the first step."""

    def __init__(self, start: Sequence[Usage]) -> None:
        self._compilations = _compilations(start)

    def step_metrics(
        self, metrics: Mapping[str, Any], flops: float, trainers: Sequence[Usage], engines: Sequence[Usage]
    ) -> dict[str, float | None]:
        """Return one step's `perf/` metrics.

        `metrics` are the step's others, and `flops` the arithmetic that its updates needed.
        """
        workers = [*trainers, *engines]
        before, self._compilations = self._compilations, _compilations(workers)
        peaks = [trainer.peak_flops or 0.0 for trainer in trainers]
        possible_flops = sum(peaks) * metrics["time/train"]
        return {
            "perf/tokens_per_s": round(metrics["tokens"] / metrics["time/step"], 2),
            "perf/env_steps_per_s": round(metrics["env_steps"] / metrics["time/step"], 2),
            "perf/mfu": round(flops / possible_flops, 4) if flops and all(peaks) else None,
            "perf/peak_gpu_gb": round(max(worker.peak_bytes for worker in workers) / 1e9, 3),
            "perf/compilations": self._compilations - before,
        }


def _compilations(workers: Sequence[Usage]) -> int:
    """Add up the workers' compilations. Workers that share a process share its count."""
    return sum({worker.process: worker.compilations for worker in workers}.values())
