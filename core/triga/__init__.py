"""Triga: one runner for the reinforcement learning of robot policies and language models.

Importing this package loads no torch, so that the command answers at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from triga_envs import RunError, UserError

if TYPE_CHECKING:
    from triga.cli.api import Run, load_policy, train

__all__ = ["Run", "RunError", "UserError", "load_policy", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'triga' has no attribute {name!r}")
    return getattr(import_module("triga.cli.api"), name)
