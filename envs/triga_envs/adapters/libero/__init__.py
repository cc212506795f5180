"""LIBERO's 130 tasks. Importing this package loads neither LIBERO nor a graphics library."""

import importlib.util
from typing import Any

from triga_envs.errors import not_installed
from triga_envs.simulator import Simulator

PACKAGES = "hf-libero mujoco==3.3.0"


def make(selection: str, **options: Any) -> Simulator:
    """Build a LIBERO simulator. See `tasks.select` for the selection, and `Libero` for the options."""
    if importlib.util.find_spec("libero") is None:
        raise not_installed("LIBERO", PACKAGES)
    from triga_envs.adapters.libero import tasks

    chosen = tasks.select(selection)
    tasks.require_assets()
    from triga_envs.adapters.libero.simulator import Libero

    return Libero(chosen, **options)
