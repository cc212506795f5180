"""An export: a trained policy in its own family's layout, and `triga.json`, which says how to run it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triga.results import files, migrations
from triga_envs import Spec, UserError
from triga_envs.actions import ActionRange

FORMAT = 3
CARD = "triga.json"

_STORED_FIELDS = ("shapes", "action_shape", "chunk", "choices", "upside_down")
_STORED_ABOUT = ("controller", "cameras")


def spec_to_json(spec: Spec) -> dict[str, Any]:
    """Return what it takes to build a policy without its environment, as JSON."""
    ranges = None if spec.action_ranges is None else [each._asdict() for each in spec.action_ranges]
    names = {"state_names": spec.names("state"), "action_names": spec.names("action")}
    return {
        "task": spec.tasks[0],
        **{name: getattr(spec, name) for name in _STORED_FIELDS},
        "action_ranges": ranges,
        **names,
        **{key: spec.about[key] for key in _STORED_ABOUT if key in spec.about},
    }


def spec_from_json(stored_spec: Mapping[str, Any]) -> Spec:
    shapes = {name: tuple(shape) for name, shape in stored_spec["shapes"].items()}
    sizes = (shapes, tuple(stored_spec["action_shape"]), stored_spec["chunk"])
    rest = {"choices": tuple(stored_spec["choices"]), "upside_down": stored_spec["upside_down"]}
    rest |= {key: tuple(stored_spec[key]) for key in ("state_names", "action_names")}
    rest["about"] = {key: stored_spec[key] for key in _STORED_ABOUT if key in stored_spec}
    stored = stored_spec["action_ranges"]
    ranges = None if stored is None else tuple(ActionRange(**each) for each in stored)
    return Spec([stored_spec["task"]], range(1), range(0), 0, *sizes, **rest, action_ranges=ranges)


def read_card(folder: Path) -> dict[str, Any] | None:
    """Read an export's `triga.json`. Return None if the folder is not an export."""
    if not (folder / CARD).exists():
        return None
    card = migrations.export(files.read_versioned(folder / CARD, FORMAT))
    if missing := [key for key in ("policy", "spec") if not isinstance(card.get(key), dict)]:
        raise UserError(f"{folder / CARD} is damaged: it has no {missing[0]}.")
    return card


def read_spec(folder: Path) -> Spec | None:
    """Return the outline of the environment that an export was trained on, or None if the folder is not an export."""
    return spec_from_json(card["spec"]) if (card := read_card(folder)) else None


def write_card(folder: Path, **contents: Any) -> None:
    files.write_atomically(folder / CARD, files.to_json({"format": FORMAT, **contents}, indent=1) + "\n")
