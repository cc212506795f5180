"""A software Vulkan driver for machines without a GPU. `python -m triga_envs.vulkan` fetches it.

SAPIEN rejects the lavapipe of older distributions, so this takes conda-forge's build, which needs no root.
"""

import asyncio
import os
import sys
from pathlib import Path

FETCH = f"{sys.executable} -m triga_envs.vulkan"


def _prefix() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "triga" / "lavapipe"


def software_driver() -> Path | None:
    """The manifest of the fetched driver, if a fetch has finished."""
    return next(_prefix().glob("share/vulkan/icd.d/lvp_icd.*.json"), None) if (_prefix() / "ready").exists() else None


def use_software_driver() -> None:
    """Point this process's Vulkan loader at the fetched driver, unless the user has chosen one."""
    driver = software_driver()
    if driver and not {"VK_ICD_FILENAMES", "VK_DRIVER_FILES"} & os.environ.keys():
        os.environ["VK_ICD_FILENAMES"] = str(driver)
    os.environ.setdefault("LP_NUM_THREADS", "0")  # each core already has a simulator process


async def fetch() -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], ["mesa-lavapipe>=25"], virtual_packages=VirtualPackage.detect())
    await install(records, _prefix(), show_progress=False)
    (_prefix() / "ready").touch()


if __name__ == "__main__":
    if software_driver() is None:
        asyncio.run(fetch())
    print(f"Software Vulkan driver: {software_driver()}", file=sys.stderr, flush=True)
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
