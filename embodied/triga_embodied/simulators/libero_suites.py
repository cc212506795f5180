"""Settings that depend on LIBERO's suite. A recipe writes one as `${per_suite:{default: 5, libero_10: 10}}`."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from triga_envs import UserError
from triga_envs.adapters.libero import tasks

_LONGEST_FIRST = ("libero_10", "libero_90", "libero_goal", "libero_object", "libero_spatial")
_KEYS = {*_LONGEST_FIRST, "several", "default"}


def for_suite(values: Mapping[str, Any], selection: str) -> Any:
    """Return the value for an `env.id`, from those for each suite, for `several` together, and the `default`.

    Without a value of their own, several suites take that of the one with the longest episodes, and libero_90 and a
    task of the user's own take libero_10's.
    """
    if values.keys() - _KEYS or "default" not in values:
        raise UserError(f"per_suite needs a default, and takes only these keys: {', '.join(sorted(_KEYS))}")
    try:
        suites = tasks.base_suites(selection)
    except UserError:  # Another simulator's id, or a mistake that LIBERO will report.
        return values["default"]
    longest = next((suite for suite in _LONGEST_FIRST if suite in suites), "libero_10")
    wanted = ["several"] * (len(suites) > 1) + [longest] + ["libero_10"] * (longest == "libero_90")
    return next(values[key] for key in (*wanted, "default") if key in values)


def _resolve(values: Mapping[str, Any], *, _root_: DictConfig) -> Any:
    """A value of `unknown` has to be given by the user, unless the run starts from another's weights."""
    value = for_suite(values, selection := _root_.env.get("id", ""))
    if value == "unknown" and not _root_.run.init_from:
        raise UserError(f"the recipe knows of no checkpoint for env.id={selection}. Set policy.path")
    return values["default"] if value == "unknown" else value


OmegaConf.register_new_resolver("per_suite", _resolve)
