"""ManiSkill tasks. Importing this package loads neither ManiSkill nor a graphics library."""

import importlib.util
import os
import warnings
from typing import Any

from triga_envs import vulkan
from triga_envs.errors import not_installed
from triga_envs.protocol import Env
from triga_envs.rules import Rules
from triga_envs.simulator import Simulator


def make(task: str, **options: Any) -> Simulator:
    """One instance of a registered task, on the CPU back end. See `Task` for the options."""
    _prepare()
    from triga_envs.maniskill.simulator import ManiSkill

    return ManiSkill(task, **options)


async def start_batched(
    task: str, rules: Rules, slots: int, *, grouped: bool, partial_resets: bool = True, **options: Any
) -> Env:
    """All slots in one instance, on the GPU back end, in this process."""
    from triga_envs.threaded import ThreadEnv

    def build() -> Any:
        _prepare()
        from triga_envs.maniskill.batched import Batched
        from triga_envs.maniskill.task import Task

        built = Task(task, slots=slots, backend="physx_cuda", **options)
        return Batched(built, rules, grouped=grouped, partial_resets=partial_resets)

    return await ThreadEnv.start(build)


def _prepare() -> None:
    if importlib.util.find_spec("mani_skill") is None:
        raise not_installed("ManiSkill", "mani-skill")
    vulkan.choose_driver()
    # ManiSkill imports MuJoCo to read model files. Mesa's EGL, once loaded, would keep lavapipe from loading.
    os.environ["MUJOCO_GL"] = "disable"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to find system libvulkan")  # SAPIEN brings its own loader
        importlib.import_module("sapien")
