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
    drifting = (wrapper for wrapper in harmless if _drifts(wrapper, may_reset=may_step))
    found = next(filter(_has_running_statistics, wrappers), None) or next(drifting, None)
    return type(found).__name__ if found else None


def declared(env: Any, name: str) -> Any:
    """Return an attribute of the outermost wrapper that has it, or else of the environment, or else None."""
    layers = [*_wrappers(env), getattr(env, "unwrapped", env)]
    return next((getattr(layer, name) for layer in layers if hasattr(layer, name)), None)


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


def _drifts(wrapper: Any, *, may_reset: bool) -> bool:
    """Whether it passes on something else, in either direction, the second time that it sees the same short episode.

    The steps of the environment under it are only pretended. Its observations are made up unless it `may_reset`.
    """
    from gymnasium.utils.env_checker import data_equivalence

    inner = wrapper.env
    wrapper.action_space.seed(0)
    actions = [wrapper.action_space.sample() for _ in range(2)]

    def first_steps(start: int) -> list[Any]:
        random.seed(0)
        np.random.seed(0)
        wrapper.unwrapped.np_random = np.random.default_rng(0)
        (obs, info), (later, _) = copy.deepcopy((starts[start], starts[1 - start]))
        step = (later, 1.0 + start, True, False, info | {"success": True})
        with (
            patch.object(inner, "reset", return_value=(obs, info)) as inner_reset,
            patch.object(inner, "step", return_value=step) as inner_step,
        ):
            first = copy.deepcopy(wrapper.reset(seed=start)[0])
            stepped = copy.deepcopy(wrapper.step(actions[start])[:2])
        passed_in = [(call.args, call.kwargs) for call in (*inner_reset.call_args_list, *inner_step.call_args_list)]
        return [first, *stepped, *copy.deepcopy(passed_in)]

    try:
        inner.observation_space.seed(0)
        starts: list[tuple[Any, dict[str, Any]]] = [
            copy.deepcopy(inner.reset(seed=seed)) if may_reset else (inner.observation_space.sample(), {})
            for seed in (1, 0)
        ]
        before, _, after = first_steps(0), first_steps(1), first_steps(0)
    except Exception:  # It needs what only a real step gives, or has a fault that its first episode will show.
        return False
    return not all(map(data_equivalence, before, after))
