"""The statistics that scale a checkpoint's actions and state, in OpenVLA's, openpi's and LeRobot's files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from triga_embodied.vla.checkpoints.files import read_json, write_json
from triga_envs.errors import UserError, suggest

Figures = Mapping[str, Any]
"""For each dimension: any of `mean`, `std`, `min`, `max`, `q01`, `q99`, and `mask`, false where none applies."""
Statistics = dict[str, Figures]
"""A data set's figures for the `action` and, if it has any, for the `state`."""

_OPENVLA, _OPENPI = {"action": "action", "state": "proprio"}, {"action": "actions", "state": "state"}
_NAMES = {"action": ("actions", "action"), "state": ("proprio", "state", "observation.state")}
_FURTHEST = 10
"""How many times its usual spread a fitted dimension may reach."""


def in_checkpoint(folder: Path, key: str | None) -> tuple[str, Statistics]:
    """Return the name and the figures of a checkpoint's statistics.

    A fine-tuned OpenVLA's own are in dataset_statistics.json. Its config.json still has those of pretraining.
    """
    own = read_json(folder / "dataset_statistics.json", optional=True)
    for file in sorted(folder.rglob("norm_stats.json"), reverse=True):
        own[file.parent.relative_to(folder).as_posix().removeprefix("assets/")] = read_json(file).get("norm_stats")
    inherited = read_json(folder / "config.json", optional=True).get("norm_stats") or {}
    return _choose(own if own and key is None else inherited | own, key, str(folder))


def in_file(file: Path, key: str | None) -> tuple[str, Statistics]:
    contents = read_json(file)
    contents = contents.get("norm_stats", contents)
    action = _first(contents, _NAMES["action"])
    is_one_set = action is not None and _first(action, _NAMES["action"]) is None
    return _choose({key or "default": contents} if is_one_set else contents, key, str(file))


def _first(entry: Any, names: Sequence[str]) -> Figures | None:
    """Return the figures under the first of these names that an entry has."""
    found = (entry.get(name) for name in names) if isinstance(entry, dict) else ()
    return next((figures for figures in found if isinstance(figures, dict)), None)


def _choose(offered: Mapping[str, Any], key: str | None, origin: str) -> tuple[str, Statistics]:
    if not offered:
        raise UserError(f"{origin} has no statistics. Set policy.statistics to a JSON file, to fit, or to unit.")
    choices = f"It has: {', '.join(sorted(offered))}."
    if key is None and len(offered) > 1:
        raise UserError(f"{origin} has several statistics, so set policy.statistics_key. {choices}")
    chosen = next((name for name in offered if key in (None, name)), f"{key}_no_noops")
    if chosen not in offered:
        nearest = suggest(str(key), offered)
        hint = f"{nearest} " if nearest.startswith("Did") else ""
        raise UserError(f"policy.statistics_key={key} is not in {origin}. {hint}{choices}")
    found = {what: figures for what, names in _NAMES.items() if (figures := _first(offered[chosen], names)) is not None}
    if "action" not in found:
        raise UserError(f"{origin}: the statistics {chosen} have none for actions.")
    return chosen, found


def measure(rows: np.ndarray) -> dict[str, Any]:
    """Compute the statistics of each dimension of [samples, dimensions]."""
    low, high = np.quantile(rows, [0.01, 0.99], axis=0)
    # A dimension that seldom moves, such as a gripper, has almost no spread. Its few moves must stay in range.
    least, most, mean = rows.min(0), rows.max(0), rows.mean(0)
    is_still = _FURTHEST * (high - low) <= most - least
    low, high = np.where(is_still, least, low), np.where(is_still, most, high)
    std = np.maximum(rows.std(0), np.maximum(most - mean, mean - least) / _FURTHEST)
    figures = {"mean": mean, "std": std, "min": least, "max": most}
    return {name: column.tolist() for name, column in (figures | {"q01": low, "q99": high}).items()}


def unit(dimensions: int) -> dict[str, Any]:
    """Return statistics that scale nothing."""
    figures = {"mean": 0.0, "std": 1.0, "min": -1.0, "max": 1.0, "q01": -1.0, "q99": 1.0}
    return {name: [value] * dimensions for name, value in figures.items()}


def write_openvla(folder: Path, key: str, statistics: Statistics) -> None:
    """Write the statistics in OpenVLA's two files.

    OpenVLA's own loader reads them from config.json, and its evaluation scripts from the file beside it.
    """
    entry = {key: {_OPENVLA[name]: figures for name, figures in statistics.items()}}
    config = read_json(folder / "config.json")
    write_json(folder / "config.json", config | {"norm_stats": (config.get("norm_stats") or {}) | entry})
    write_json(folder / "dataset_statistics.json", entry)


def write_openpi(folder: Path, key: str, statistics: Statistics) -> None:
    """Write the statistics both where openpi looks for them and where RLinf does."""
    known = ("mean", "std", "q01", "q99")
    entry = {_OPENPI[name]: {field: figures.get(field) for field in known} for name, figures in statistics.items()}
    for place in (folder / "assets" / key, folder / key):
        place.mkdir(parents=True, exist_ok=True)
        write_json(place / "norm_stats.json", {"norm_stats": entry})
