"""Choosing a Vulkan driver. `python -m triga_envs.vulkan` fetches a software one."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from triga_envs import machine

_CHOSEN_BY = {"VK_ICD_FILENAMES", "VK_DRIVER_FILES"}


def software_folder() -> Path:
    return machine.cache_folder() / "lavapipe"


def software_driver() -> Path | None:
    """Return the manifest of the fetched driver, if a fetch has finished."""
    return (
        next(software_folder().glob("share/vulkan/icd.d/lvp_icd.*.json"), None)
        if (software_folder() / "ready").exists()
        else None
    )


@cache
def choose_driver() -> None:
    """In a process with no GPU, point Vulkan's loader at a driver that works there, or at none.

    The user's choice comes first, then the fetched driver, then the system's. NVIDIA's crashes a process from which
    the GPUs are hidden, and so may others, so any but the fetched one is first tried in a process of its own.
    """
    if machine.gpu_uuid() is not None:
        return
    fetched = software_driver()
    if (not fetched or _CHOSEN_BY & os.environ.keys()) and not _crashes():
        return
    os.environ.pop("VK_DRIVER_FILES", None)
    os.environ["VK_ICD_FILENAMES"] = str(fetched or software_folder() / "absent.json")
    # Otherwise Mesa makes a folder of its own, and crashes if another process is making it too.
    os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())


def _crashes() -> bool:
    """Whether starting SAPIEN's renderer kills or hangs a process, as opposed to working or raising."""
    probe = "import os, sapien; sapien.render.RenderMaterial(); os._exit(0)"
    try:
        return subprocess.run([sys.executable, "-c", probe], capture_output=True, cwd="/", timeout=120).returncode < 0
    except subprocess.TimeoutExpired:
        return True


def remedy(gpu: bool) -> str:
    own = importlib.util.find_spec("rattler") is not None  # not so in the venv of `env.python`
    software = f"Mesa's lavapipe with `{sys.executable if own else '.venv/bin/python'} -m triga_envs.vulkan`"
    ours = (str(software_folder()), "sapien/vulkan_library")  # the user set neither
    chosen = [name for name in sorted(_CHOSEN_BY & os.environ.keys()) if not any(p in os.environ[name] for p in ours)]
    unset = f" {chosen[0]}={os.environ[chosen[0]]} chooses the driver here: unset it." if chosen else ""
    if not gpu:
        return f"Install {software}.{unset}"
    return f"{machine.GRAPHICS_DRIVER} Or render in software: install {software}, and set env.device=cpu.{unset}"
