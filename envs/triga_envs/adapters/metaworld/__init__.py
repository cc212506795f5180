"""MetaWorld's 50 tasks. Importing this package loads neither MetaWorld nor a graphics library."""

import importlib.util
from typing import Any

from triga_envs.errors import not_installed
from triga_envs.simulator import Simulator


def make(selection: str, **options: Any) -> Simulator:
    """Build a MetaWorld simulator for tasks, `MT10` or `MT50`, joined with +. See `MetaWorld` for the options."""
    if importlib.util.find_spec("metaworld") is None:
        raise not_installed("MetaWorld", "metaworld")
    from triga_envs.adapters.metaworld.simulator import MetaWorld

    return MetaWorld(selection, **options)
