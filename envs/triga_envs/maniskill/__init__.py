"""ManiSkill tasks. Importing this package loads neither ManiSkill nor a graphics library."""

import importlib.util
import warnings
from typing import Any

from triga_envs import vulkan
from triga_envs.errors import UserError
from triga_envs.slots import Simulator


def make(task: str, **options: Any) -> Simulator:
    """One instance of a registered task. See `ManiSkill` for the options."""
    if importlib.util.find_spec("mani_skill") is None:
        raise UserError("ManiSkill is not installed. Run `bash requirements/install.sh embodied`.")
    vulkan.use_software_driver()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to find system libvulkan")  # SAPIEN brings its own loader
        from triga_envs.maniskill.simulator import ManiSkill

    return ManiSkill(task, **options)
