"""What a run is made from: its settings, and the files that they name. Also how those change between starts."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from triga.config import Config, references
from triga.config.overrides import flatten
from triga.results import files, fingerprints

WEIGHTS = "policy.path"
BESIDE_WEIGHTS = "'s config and tokenizer"
HIDDEN = "an earlier value"
"""It stands for a value that may have been a secret."""


class NamedFile(NamedTuple):
    """What a setting names: a file, a folder, or something that is neither, such as a name on a hub."""

    place: str
    fingerprint: str | None


class Change(NamedTuple):
    """A setting or a file that differs between one start of a run and the next."""

    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}: {self.before} then, {self.after} now"


@dataclass(frozen=True)
class Inputs:
    """What a run is made from: its settings, and fingerprints of the files that they name."""

    settings: dict[str, Any]
    """The run's settings, by dotted key, with references to the environment unresolved."""
    files: dict[str, NamedFile]
    """The files that those name, by the labels of `Config.paths`, such as `tools[1]`."""
    digests: dict[str, str]
    """A checksum of each reference's value. Text among a user's own `kwargs` has none, so that a key can be rotated."""

    @classmethod
    def of(cls, config: Config) -> "Inputs":
        settings, values = flatten(config.as_written()), referenced_values(config)
        named = {}
        for label, place in config.paths().items():
            if not place:
                continue
            key = key_of(label)
            shown = str(settings.get(key)) if key in values else place
            fingerprint = fingerprints.of_weights if key == WEIGHTS else fingerprints.of_contents
            named[label] = NamedFile(shown, fingerprint(place))
            if key == WEIGHTS:
                named[f"{label}{BESIDE_WEIGHTS}"] = NamedFile(shown, fingerprints.of_model_settings(place))
        digests = {
            key: hashlib.sha256(repr(value).encode()).hexdigest()[:16]
            for key, value in values.items()
            if key in config.identity_keys() or isinstance(value, int | float) or "kwargs" not in key
        }
        return cls(settings, named, digests)


def referenced_values(config: Config) -> dict[str, Any]:
    """Return the value of each setting that comes from the environment, by its dotted key."""
    return {".".join(map(str, key)): reference.value for key, reference in config.references.items()}


def key_of(label: str) -> str:
    """Return the setting that a label of `Config.paths`, such as `tools[1]`, belongs to."""
    return re.split(r"[\[']", label)[0]


def changed_settings(before: Inputs, now: Inputs, config: Config) -> list[Change]:
    """Return how the settings differ. `now` is of `config`."""
    values, changes = referenced_values(config), []
    for key in sorted((before.settings.keys() | now.settings.keys()) - {"run.dir"}):
        old, new = before.settings.get(key), now.settings.get(key)
        if key in before.digests and key in now.digests:
            changes += [Change(key, HIDDEN, new)] if before.digests[key] != now.digests[key] else []
        elif key in values and "${" not in str(old):
            changes += [Change(key, HIDDEN, new)] if differ(old, values[key]) else []
        elif differ(old, new):
            changes.append(Change(key, old, new))
    return changes


def without_secrets(change: dict[str, Any], config: Config) -> dict[str, Any]:
    """Hide the values in a recorded change of a setting that now comes from the environment."""
    if change["key"] not in referenced_values(config):
        return change
    return change | {end: HIDDEN for end in ("before", "after") if not references.variables(change[end])}


def differ(before: Any, after: Any) -> bool:
    """Return whether a setting has changed.

    A dictionary is a key of its own only while it is empty. Values are compared as `run.json` holds them.
    """
    old, new = (json.loads(files.to_json(value)) for value in (before, after))
    return old != new and not (old in ({}, None) and new in ({}, None))


def edited(before: Inputs, now: Inputs) -> list[str]:
    """Return the labels of the files whose contents are known to differ."""
    labels = sorted(before.files.keys() & now.files.keys())
    pairs = {label: (before.files[label].fingerprint, now.files[label].fingerprint) for label in labels}
    return [label for label, (old, new) in pairs.items() if old and new and old != new]
