"""Stepping a MetaWorld task without its shaped reward, which takes longer than its physics.

A task finds success and the shaping terms in the same method. So that still runs, with the terms' functions idle.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

from metaworld.utils import reward_utils

_SUCCEEDS_BY_GRASPING = ("stick-push-v3",)


def _zero(*args: Any, **kwargs: Any) -> float:
    return 0.0


_IDLE = SimpleNamespace(tolerance=_zero, hamacher_product=_zero, rect_prism_tolerance=_zero)


@contextmanager
def _without_shaping(task_class: type) -> Iterator[None]:
    module = vars(sys.modules[task_class.__module__])
    module["reward_utils"] = _IDLE
    try:
        yield
    finally:
        module["reward_utils"] = reward_utils


@cache
def unshaped(task: str, task_class: Any) -> type:
    """Return a subclass with the same states and successes. Its reward, and the rest of its `info`, mean nothing."""

    def evaluate_state(env: Any, obs: Any, action: Any) -> Any:
        with _without_shaping(task_class):
            return task_class.evaluate_state(env, obs, action)

    members: dict[str, Any] = {"evaluate_state": evaluate_state, "_gripper_caging_reward": _zero}
    if task not in _SUCCEEDS_BY_GRASPING:
        members["touching_object"] = _zero
    return type(task_class.__name__, (task_class,), members)
