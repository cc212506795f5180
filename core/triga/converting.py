"""What the converters of other systems' jobs share: an account of the job's settings, and the recipe that results."""

import logging
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatch
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import yaml

from triga.cluster.placement import Cluster, place
from triga.config import recipes
from triga.config.overrides import GROUPS
from triga.config.schema import validate_values
from triga_envs.errors import UserError

log = logging.getLogger("triga.converting")

Ours = dict[str, Any]
"""Triga's settings by their dotted keys. A key without a dot, such as `engine`, is a choice in `defaults`."""

CHANGES = "MAY CHANGE THE RESULT"


class Account:
    """Another system's settings by their dotted keys, with an account of those that the recipe has not taken."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.left = dict(settings)
        """The settings that have not been taken yet."""
        self._notes: list[str] = []

    def spelling(self, key: str) -> str:
        """Return a key as the job wrote it."""
        return key

    def take(self, key: str, default: Any = None, among: Collection[str] = ()) -> Any:
        """Take a setting. It must be a number if its default is one, and any of `among` if there are such."""
        value, name = self.left.pop(key, None), self.spelling(key)
        value = default if value is None else value
        if among and str(value) not in among:
            raise UserError(f"{name}={value} has no counterpart. These have: {', '.join(among)}.")
        if type(default) in (int, float) and type(value) not in (int, float):
            raise UserError(f"{name}={value} must be a number.")
        if type(default) is bool and type(value) is not bool:
            raise UserError(f"{name}={value} must be True or False.")
        if type(default) is list and type(value) is not list:
            raise UserError(f"{name}={value} must be a list.")
        return value

    def take_count(self, key: str, default: int | None = None) -> int:
        value = self.take(key, default)
        if type(value) not in (int, float) or value < 1 or value % 1:
            raise UserError(f"{self.spelling(key)}={value} must be a whole number, from 1.")
        return int(value)

    def take_each(self, keys: Mapping[str, tuple[str, Any]]) -> Ours:
        """Take settings that mean the same here. `keys` has, for each of theirs, ours and their default."""
        return {ours: self.take(key, default) for key, (ours, default) in keys.items()}

    def take_under(self, prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): self.take(key) for key in list(self.left) if key.startswith(prefix)}

    def matching(self, globs: str) -> dict[str, Any]:
        """Return the settings, not yet taken, whose keys match any of these patterns, which `|` joins."""
        return {key: value for key, value in self.left.items() if matches(key, globs)}

    def note(self, key: str, value: Any, reason: str = "", *, harmless: bool = False) -> None:
        """Say that a setting is not carried over as it is."""
        verdict = "does not change the result" if harmless else CHANGES
        self._notes.append(f"{self.spelling(key)}={value}: {verdict}{reason and '; '}{reason}.")


def matches(key: str, globs: str) -> bool:
    return any(fnmatch(key, glob) for glob in globs.split("|"))


class Converted(NamedTuple):
    """The text of a recipe, and a line for each setting that it does not carry over as it was."""

    text: str
    notes: list[str]

    def print(self) -> None:
        print(self.text, end="")
        for note in self.notes:
            print(f"not carried over: {note}", file=sys.stderr)


def write(base: str, ours: Ours, comments: Sequence[str], notes: Sequence[str]) -> Converted:
    """Write a recipe that builds on `base`. A setting whose value is None is left out."""
    tree: dict[str, Any] = {}
    for key, value in sorted(ours.items()):
        *sections, name = key.split(".")
        if key not in GROUPS and value is not None:
            branch = tree
            for section in sections:
                branch = branch.setdefault(section, {})
            branch[name] = value
    chosen = [f"{group}: {ours[group]}" for group in GROUPS[:3]]
    overridden = [f"override {group}: {ours[group]}" for group in GROUPS[3:] if ours.get(group)]
    comments = [*comments, *["Not carried over:"] * bool(notes), *(f"  {note}" for note in notes)]
    text = "".join(f"# {' '.join(comment.splitlines())}\n" for comment in comments)
    text += f"defaults: [{', '.join([base, *chosen, '_self_', *overridden])}]\n"
    return Converted(text + yaml.safe_dump(tree, allow_unicode=True), list(notes))


def check(text: str, their_keys: Mapping[str, str], file_keys: tuple[str, ...]) -> None:
    """Raise if Triga would refuse the recipe. `their_keys` says where some of ours come from, for the message.

    The job is seldom converted where it runs, so a fault in one of the `file_keys` gets only a warning.
    """
    with NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        try:
            config = recipes.build(file.name, policy_only=True)
            faults = list(validate_values(config)) or list(config.validate())
            if refusals := [fault for fault in faults if not fault.startswith(file_keys)]:
                raise UserError("\n".join(refusals))
            if config.cluster.gpus_per_node:
                place(config, Cluster(config.cluster.nodes or 1, config.cluster.gpus_per_node))
        except UserError as error:
            reason = str(error).replace(file.name, "the recipe")
            keys = [
                key for mine, key in their_keys.items() if "." in mine and re.search(rf"{re.escape(mine)}\b", reason)
            ]
            hint = f"\nAdd {' or '.join(f'{key}=VALUE' for key in keys)} to the command." if keys else ""
            raise UserError(f"Triga would refuse this job: {reason}{hint}") from None
    for fault in faults:
        log.warning(fault)
