"""Choosing a Vulkan driver. `python -m triga_envs.vulkan` fetches a software one.

SAPIEN rejects the lavapipe of older distributions, so this takes conda-forge's build, which needs no root.
"""

import asyncio
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from triga_envs import machine

_CHOSEN_BY = {"VK_ICD_FILENAMES", "VK_DRIVER_FILES"}


def _prefix() -> Path:
    return machine.cache_folder() / "lavapipe"


def software_driver() -> Path | None:
    """The manifest of the fetched driver, if a fetch has finished."""
    return next(_prefix().glob("share/vulkan/icd.d/lvp_icd.*.json"), None) if (_prefix() / "ready").exists() else None


def choose_driver() -> None:
    """In a process with no GPU, point Vulkan's loader at the fetched driver, unless the user has chosen one."""
    driver = software_driver()
    if driver and not _CHOSEN_BY & os.environ.keys() and machine.gpu_uuid() is None:
        os.environ["VK_ICD_FILENAMES"] = str(driver)
        # Otherwise Mesa makes a folder of its own, and crashes if another process is making it too.
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())


def remedy(gpu: bool) -> str:
    own = importlib.util.find_spec("rattler") is not None  # not so in the venv of `env.python`
    software = f"Mesa's lavapipe with `{sys.executable if own else '.venv/bin/python'} -m triga_envs.vulkan`"
    ours = (str(_prefix()), "sapien/vulkan_library")  # the user set neither
    chosen = [name for name in sorted(_CHOSEN_BY & os.environ.keys()) if not any(p in os.environ[name] for p in ours)]
    unset = f" {chosen[0]}={os.environ[chosen[0]]} chooses the driver here: unset it." if chosen else ""
    if not gpu:
        return f"Install {software}.{unset}"
    return f"{machine.GRAPHICS_DRIVER} Or render in software: install {software}, and set env.device=cpu.{unset}"


async def fetch() -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(
        [os.environ.get("TRIGA_CONDA_CHANNEL", "conda-forge")],
        ["mesa-lavapipe>=25"],
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, _prefix(), show_progress=False)
    (_prefix() / "ready").touch()


if __name__ == "__main__":
    if software_driver() is None:
        asyncio.run(fetch())
    print(f"Software Vulkan driver: {software_driver()}", file=sys.stderr, flush=True)
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
