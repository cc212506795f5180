"""Reading evaluations out of a run's lines of metrics, and ranking them."""

import re
from collections.abc import Mapping
from typing import Any

Score = tuple[float, ...]


def evaluated(line: Mapping[str, Any]) -> bool:
    return any(key.startswith("eval/") for key in line)


def named(line: Mapping[str, Any], prefix: str = "eval") -> list[str]:
    """Return each NAME that has a `PREFIX/NAME/success`: a set, a task, a data file or a `data_source`."""
    matches = (re.fullmatch(rf"{prefix}/(.+)/success", key) for key in line)
    return [match[1] for match in matches if match and match[1].rpartition("/")[2] not in ("info", "reward")]


def sets(line: Mapping[str, Any]) -> list[str]:
    """Return those of the named evaluations that are `eval.sets`. Only they log a mean length."""
    return [name for name in named(line) if f"eval/{name}/length" in line]


def headline(line: Mapping[str, Any]) -> str | None:
    """Return how the keys of a step's main evaluation begin: `eval/`, or without that, as its first set's do."""
    if "eval/success" in line or "eval/failed_episodes" in line:
        return "eval/"
    return next((f"eval/{name}/" for name in sets(line)), None)


def score(line: Mapping[str, Any]) -> Score | None:
    """Return how good a step's evaluation was, where more is better, or None if it had none.

    That is its success, then its return, then its step. Fine-tuning takes those of its first set, or else its loss.
    """
    if (prefix := headline(line)) and line.get(f"{prefix}return") is not None:
        return line[f"{prefix}success"], line[f"{prefix}return"], line["step"]
    return None if line.get("eval/loss") is None else (-line["eval/loss"], line["step"])
