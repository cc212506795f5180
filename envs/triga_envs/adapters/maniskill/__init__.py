"""ManiSkill tasks. Importing this package loads neither ManiSkill nor a graphics library."""

import importlib.util
import os
import warnings
from pathlib import Path
from typing import Any

from triga_envs.adapters.maniskill import physx
from triga_envs.errors import not_installed
from triga_envs.host.rules import Rules
from triga_envs.protocol import Env
from triga_envs.render import vulkan
from triga_envs.simulator import Simulator


def make(task: str, **options: Any) -> Simulator:
    """Build one instance of a registered task, with CPU physics. See `Task` for the options."""
    _prepare()
    from triga_envs.adapters.maniskill.simulator import ManiSkill

    return ManiSkill(task, **options)


async def start_batched(
    task: str, rules: Rules, slots: int, *, grouped: bool, partial_resets: bool = True, **options: Any
) -> Env:
    """Start all slots as one instance with GPU physics, in this process."""
    from triga_envs.host.thread_env import ThreadEnv

    def build() -> Any:
        enable_gpu_physics()
        from triga_envs.adapters.maniskill.batched import Batched
        from triga_envs.adapters.maniskill.task import Task

        built = Task(task, slots=slots, backend="physx_cuda", **options)
        return Batched(built, rules, grouped=grouped, partial_resets=partial_resets)

    return await ThreadEnv.start(build)


def enable_gpu_physics() -> None:
    """Load PhysX's GPU library into this process, or raise `physx.NoPhysX`."""
    _prepare()
    physx.enable()


def fetch_physx(sapien_home: Path) -> None:
    """Download the GPU library of the installed SAPIEN's PhysX. That needs no GPU."""
    _prepare()
    physx.fetch(sapien_home, importlib.import_module("sapien").physx.version())


def _prepare() -> None:
    if importlib.util.find_spec("mani_skill") is None:
        raise not_installed("ManiSkill", "mani-skill")
    vulkan.choose_driver()
    # ManiSkill imports MuJoCo to read model files. Mesa's EGL, once loaded, would keep lavapipe from loading.
    os.environ["MUJOCO_GL"] = "disable"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to find system libvulkan")  # SAPIEN brings its own loader
        importlib.import_module("sapien")
