"""From each stored format to the next. Files are migrated as they are read, so nothing else knows of old formats.

Every function is pure: it takes a file's contents in one format, and returns them in the next. Where format 2 only
added keys, the step to it is `dict`, and the step to format 3 fills in whichever are missing.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triga.config.overrides import flatten

Json = dict[str, Any]

_VLAS = ("openvla", "openvla_oft", "pi0", "pi05", "smolvla")
_ONCE_WARNINGS = (
    *("instructions", "other_task", "turned_frames", "squash", "unsteered", "unused_weights"),
    *("stateful_wrappers", "cached_data", "doubtful_data", "partial_eval", "train_on_eval"),
)
"""The words of `run.allow` for what a run of format 2 could begin with."""


def _with_missing(config: Json, section: str, values: Json, names: Sequence[str] = ()) -> Json:
    """Add the keys that a section lacks. With `names`, only a section that has one of them gets any."""
    written = config.get(section)
    if not isinstance(written, Mapping) or (names and written.get("name") not in names):
        return config
    return config | {section: values | dict(written)}


def _with_early_values(config: Json) -> Json:
    """Spell out what a run did before each of these keys existed. Some came during format 2."""
    config = _with_missing(config, "reward", {"answer": "marked", "success_at": None})
    config = _with_missing(config, "data", {"list_choices": False, "context_keys": [], "max_loaded_rows": None})
    config = _with_missing(config, "policy", {"vision_tower": False}, ["causal_lm"])
    config = _with_missing(config, "policy", {"augment": "none", "crop": 1.0}, _VLAS)
    config = _with_missing(config, "env", {"cameras": "in_order"}, ["gymnasium"])
    config = _with_missing(config, "env", {"image_size": 224, "wrist_image_size": None}, ["behavior"])
    config = _with_missing(config, "env", {"held_out": 0.0}, ["demonstrations"])
    return _with_missing(config, "env", {"reward": "task", "shader": None}, ["maniskill"])


def _config_to_3(config: Json) -> Json:
    """Keep a run's weights meaning what they meant."""
    config = _with_early_values(config)
    config = _with_missing(config, "policy", {"action_units": "environment"}, _VLAS)
    if isinstance(data := config.get("data"), dict) and data.get("decimal_comma") is None:
        config = config | {"data": data | {"decimal_comma": False}}
    config = _with_missing(config, "env", {"scene_state": False}, ["demonstrations"])
    return _with_missing(config, "env", {"starts": "benchmark"}, ["libero"])


def _run_to_2(run: Json, config: Json) -> Json:
    settings = {key: value for key, value in flatten(config).items() if key != "defaults"}
    return run | {"changes": [], "files": None, "settings": settings}


def _run_to_3(run: Json) -> Json:
    settings = run["settings"]
    kept = {key: value for key, value in run.items() if key != "first_format"}
    if settings.get("data.decimal_comma", False) is None:
        kept["settings"] = settings | {"data.decimal_comma": False}
    choices = {"schedule_steps": settings.get("run.steps")}
    kept |= {"folder": settings.get("run.dir") or ".", "recipe": None, "digests": {}, "choices": choices}
    return kept | {"allowed": list(_ONCE_WARNINGS)}


def _checkpoint_to_3(state: Json) -> Json:
    """It did not list its files, so they are given as patterns."""
    parts = ("policy", "optimizer", "reference", "algorithm", "loss_scale", "episodes")
    files = [f"{part}{shard}.safetensors" for part in parts for shard in ("", ".*-of-*")]
    files += ["replay/index.json", "replay/rows_*_*.safetensors"]
    spec = state.get("spec") and _whole_spec(state["spec"])
    return {"open_groups": [], "evaluation_due": False} | state | {"files": files, "spec": spec}


def _whole_spec(spec: Json) -> Json:
    """Format 1 has no bounds. Only Gymnasium had any, and only it has `choices`."""
    return {"action_ranges": None if spec.get("choices") else [], "state_names": [], "action_names": []} | spec


def _export_to_3(card: Json) -> Json:
    """A VLA gave whatever its environment took, which was scaled if that had bounds."""
    if not isinstance(card.get("spec"), dict):
        return card
    spec = _whole_spec(card["spec"])
    units = "robot" if spec["action_ranges"] == [] else "environment"
    return _with_missing(card, "policy", {"action_units": units}, _VLAS) | {"spec": spec}


def _migrated(contents: Json, version: int, steps: Sequence[Callable[[Json], Json]]) -> Json:
    for step in steps[version - 1 :]:
        contents = step(contents)
    return contents


def config(contents: Json, version: int) -> Json:
    """Migrate the `config.yaml` of a run whose `run.json` has this format."""
    return _migrated(contents, version, [dict, _config_to_3])


def run(contents: Json, read_config: Callable[[], Json]) -> Json:
    """Migrate a `run.json`. `read_config` gives the run's `config.yaml`, which only format 1 needs."""
    return _migrated(contents, contents["format"], [lambda run: _run_to_2(run, read_config()), _run_to_3])


def checkpoint(state: Json) -> Json:
    return _migrated(state, state["format"], [dict, _checkpoint_to_3])


def span_name(name: str) -> str:
    """Migrate a call's name in `trace.json`. Up to format 2, an engine had another name for a merged `act`."""
    return "act" if name == "submit" else name


def export(card: Json) -> Json:
    return _migrated(card, card["format"], [dict, _export_to_3])
