"""What the installed back ends need of a machine, beyond their packages. They compile kernels as they first run."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

BACK_ENDS = ("triton", "vllm", "sglang", "megatron-core")


def installed() -> dict[str, str]:
    """Return the version of each back end that is there."""
    return {name: found.version for name in BACK_ENDS for found in distributions(name=name)}


def missing(back_ends: dict[str, str]) -> Iterator[str]:
    """Yield a sentence for each thing that a back end cannot run without, with the command that installs it."""
    if "triton" in back_ends:
        if not (os.environ.get("CC") or _program("gcc") or _program("clang")):
            yield "Triton needs a C compiler: `sudo apt install g++`."
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            yield f"Triton needs Python.h: `sudo apt install python{sysconfig.get_python_version()}-dev`."
    if "sglang" in back_ends:
        if not _program("ninja"):
            yield "SGLang needs ninja: `sudo apt install ninja-build`."
        if not (os.environ.get("CXX") or _program("c++")):
            yield "SGLang needs a C++ compiler: `sudo apt install g++`."
    if "vllm" in back_ends and os.environ.get("VLLM_USE_FLASHINFER_SAMPLER") == "1" and not shutil.which("nvcc"):
        yield "vLLM's FlashInfer sampler needs nvcc: install the CUDA toolkit, or `unset VLLM_USE_FLASHINFER_SAMPLER`."


def limitations(back_ends: dict[str, str]) -> Iterator[str]:
    """Yield a sentence for each thing that a back end is slower without."""
    if "vllm" in back_ends and not shutil.which("nvcc"):
        yield "There is no nvcc, so vLLM samples without FlashInfer."
    if "megatron-core" in back_ends and not any(distributions(name="transformer_engine")):
        yield "There is no Transformer Engine, so Megatron uses its plain layers."


def _program(name: str) -> str | None:
    """Find a program on the PATH, or among the venv's programs, which Triga adds to an engine's PATH."""
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
