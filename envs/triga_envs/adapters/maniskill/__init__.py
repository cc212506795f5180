"""ManiSkill tasks. Importing this package loads neither ManiSkill nor a graphics library."""

import importlib.util
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from triga_envs.adapters.maniskill import physx
from triga_envs.errors import not_installed
from triga_envs.host.rules import Rules
from triga_envs.protocol import Env
from triga_envs.render import vulkan
from triga_envs.simulator import Simulator


def make(task: str, **options: Any) -> Simulator:
    """Build one slot with CPU physics, for a task or several joined with +. See `ManiSkillTask` for the options."""
    _prepare()
    from triga_envs.adapters.maniskill.multitask import MultiTask
    from triga_envs.adapters.maniskill.simulator import ManiSkill

    simulators = [ManiSkill(name, **options) for name in _names(task)]
    return MultiTask(simulators) if len(simulators) > 1 else simulators[0]


async def start_batched(
    task: str, rules: Rules, slots: int, *, grouped: bool, partial_resets: bool = True, **options: Any
) -> Env:
    """Start all slots as one instance of each task with GPU physics, in this process."""
    from triga_envs.host.thread_env import ThreadEnv

    def build() -> Any:
        enable_gpu_physics()
        from triga_envs.adapters.maniskill.batched import Batched
        from triga_envs.adapters.maniskill.multitask import BatchedMultiTask
        from triga_envs.adapters.maniskill.task import ManiSkillTask

        built = [ManiSkillTask(name, slots=slots, backend="physx_cuda", **options) for name in _names(task)]
        batched = partial(Batched, grouped=grouped, partial_resets=partial_resets)
        return BatchedMultiTask(built, rules, batched) if len(built) > 1 else batched(built[0], rules)

    return await ThreadEnv.start(build)


def enable_gpu_physics() -> None:
    """Load PhysX's GPU library into this process, or raise `physx.NoPhysX`."""
    _prepare()
    physx.enable()


def fetch_physx(sapien_home: Path) -> None:
    """Download the GPU library of the installed SAPIEN's PhysX. That needs no GPU."""
    _prepare()
    physx.fetch(sapien_home, importlib.import_module("sapien").physx.version())


def _names(selection: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in selection.split("+")))


def _prepare() -> None:
    if importlib.util.find_spec("mani_skill") is None:
        raise not_installed("ManiSkill", "mani-skill")
    vulkan.choose_driver()
    # ManiSkill imports MuJoCo to read model files. Mesa's EGL, once loaded, would keep lavapipe from loading.
    os.environ["MUJOCO_GL"] = "disable"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to find system libvulkan")  # SAPIEN brings its own loader
        importlib.import_module("sapien")
