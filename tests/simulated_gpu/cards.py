"""The cards that can be simulated, and the small C library that describes one to torch."""

import ctypes
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Card(NamedTuple):
    major: int
    minor: int
    processors: int
    threads: int
    shared_bytes: int


CARDS = {
    "H100": Card(9, 0, 132, 2048, 232_448),
    "A100": Card(8, 0, 108, 2048, 166_912),
    "L40S": Card(8, 9, 142, 1536, 101_376),
}

_RUNTIME = """
#include <driver_types.h>
int cudaGetDeviceCount(int *count) {{ *count = 1; return 0; }}
int cudaGetDevice(int *device) {{ *device = 0; return 0; }}
int cudaSetDevice() {{ return 0; }}
int cudaGetLastError() {{ return 0; }}
int cudaDeviceSynchronize() {{ return 0; }}
int cudaDriverGetVersion(int *version) {{ *version = 13000; return 0; }}
int cudaDeviceGetStreamPriorityRange(int *least, int *most) {{ *least = 0; *most = -5; return 0; }}
int cudaStreamIsCapturing(void *stream, int *status) {{ *status = 0; return 0; }}
int cudaStreamGetCaptureInfo(void *stream, int *status) {{ *status = 0; return 0; }}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {{ *flags = 0; *active = 1; return 0; }}
int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {{
  *properties = (struct cudaDeviceProp){{
    .name = "NVIDIA {name}", .major = {major}, .minor = {minor}, .multiProcessorCount = {processors},
    .maxThreadsPerMultiProcessor = {threads}, .sharedMemPerBlockOptin = {shared_bytes}, .sharedMemPerBlock = 49152,
    .warpSize = 32, .regsPerMultiprocessor = 65536, .maxThreadsPerBlock = 1024, .totalGlobalMem = 80ul << 30,
    .l2CacheSize = 40 << 20}};
  return 0;
}}
"""
_NOT_SUPPORTED = 801


def install(name):
    """Stand in for the driver. Autograd and the choice of an attention kernel ask it from C++."""
    assert "torch" not in sys.modules, "a card must be installed before torch is imported"
    site = Path(importlib.util.find_spec("torch").origin).parents[1]
    source = _RUNTIME.format(name=name, **CARDS[name]._asdict())
    needed = subprocess.check_output(["nm", "-Du", site / "torch/lib/libcaffe2_nvrtc.so"], text=True).split()
    others = [symbol for symbol in needed if symbol.startswith("cu") and symbol not in source]
    source += "".join(f"int {symbol}() {{ return {_NOT_SUPPORTED}; }}\n" for symbol in others)
    headers = [f"-I{site}/nvidia/cu13/include", f"-I{site}/triton/backends/nvidia/include"]
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *headers, "-xc", "-", "-o", library.name]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(library.name, ctypes.RTLD_GLOBAL)
    return CARDS[name]
