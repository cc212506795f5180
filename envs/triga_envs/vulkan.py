"""`python -m triga_envs.vulkan` fetches a software Vulkan driver, for rendering without a GPU.

SAPIEN rejects the lavapipe of older distributions, so this takes conda-forge's build, which needs no root.
"""

import asyncio
import os
import sys

from triga_envs.render.vulkan import software_driver, software_folder


async def fetch() -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(
        [os.environ.get("TRIGA_CONDA_CHANNEL", "conda-forge")],
        ["mesa-lavapipe>=25"],
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, software_folder(), show_progress=False)
    (software_folder() / "ready").touch()


if __name__ == "__main__":
    if software_driver() is None:
        asyncio.run(fetch())
    print(f"Software Vulkan driver: {software_driver()}", file=sys.stderr, flush=True)
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
