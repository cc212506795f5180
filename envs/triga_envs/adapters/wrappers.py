"""Finding Gymnasium wrappers that carry something from one episode to the next, as a running normaliser does."""

import copy
import random
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np

_OF_EVERY_ID = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker"}


def stateful(env: Any, *, may_step: bool) -> str | None:
    """Return the name of a wrapper through which an episode depends on those before it, if there is one.

    Unless it `may_step`, the environment may be a real robot, and only wrappers that merely transform are tried out.
    """
    wrappers = [wrapper for wrapper in _wrappers(env) if type(wrapper).__name__ not in _OF_EVERY_ID]
    harmless = [wrapper for wrapper in reversed(wrappers) if may_step or _only_transforms(wrapper)]
    found = next(filter(_has_running_statistics, wrappers), None) or next(filter(_drifts, harmless), None)
    return type(found).__name__ if found else None


def _wrappers(env: Any) -> Iterator[Any]:
    from gymnasium import Wrapper

    while isinstance(env, Wrapper):
        yield env
        env = env.env


def _only_transforms(wrapper: Any) -> bool:
    from gymnasium import ObservationWrapper, RewardWrapper

    return type(wrapper).step in (ObservationWrapper.step, RewardWrapper.step)


def _has_running_statistics(wrapper: Any) -> bool:
    is_frozen = vars(wrapper).get("_update_running_mean") is False
    has_any = any(hasattr(held, "mean") and hasattr(held, "update") for held in vars(wrapper).values())
    return has_any and not is_frozen


def _drifts(wrapper: Any) -> bool:
    """Whether it makes something else of the same first steps, the second time that it sees them.

    The environment under it is reset twice. Its steps are only pretended.
    """
    from gymnasium.utils.env_checker import data_equivalence

    inner = wrapper.env
    wrapper.action_space.seed(0)
    action = wrapper.action_space.sample()

    def first_steps(start: int) -> list[Any]:
        random.seed(0)
        np.random.seed(0)
        wrapper.unwrapped.np_random = np.random.default_rng(0)
        (obs, info), (later, _) = copy.deepcopy((starts[start], starts[1 - start]))
        with (
            patch.object(inner, "reset", return_value=(obs, info)),
            patch.object(inner, "step", return_value=(later, 1.0 + start, False, False, dict(info))),
        ):
            return [copy.deepcopy(wrapper.reset(seed=start)[0]), *copy.deepcopy(wrapper.step(action)[:2])]

    try:
        starts = [copy.deepcopy(inner.reset(seed=seed)) for seed in (1, 0)]
        before, _, after = first_steps(0), first_steps(1), first_steps(0)
    except Exception:  # It needs what only a real step gives, or has a fault that its first episode will show.
        return False
    return not all(map(data_equivalence, before, after))
