"""The rule for resuming: a run goes on under any setting, except another task, model or algorithm.

`run.json` remembers the settings that the run last had, the files that they named, and every change with its step.
"""

import json
import logging
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from triga.config import Config, recipes
from triga.config.overrides import flatten, typed_keys
from triga.run import files, fingerprints, progress
from triga.run.folder import FORMAT, RunFolder
from triga_envs import UserError

log = logging.getLogger(__name__)

_WEIGHTS = "policy.path"
_BESIDE_WEIGHTS = "'s config and tokenizer"


class NamedFile(NamedTuple):
    """What a setting names: a file, a folder, or something that is neither, such as a name on a hub."""

    place: str
    fingerprint: str | None


@dataclass(frozen=True)
class Inputs:
    """What a run is made from."""

    settings: dict[str, Any]
    """The run's settings, by dotted key."""
    files: dict[str, NamedFile]
    """The files that those name, by the labels of `Config.paths`, such as `tools[1]`."""

    @classmethod
    def of(cls, config: Config) -> "Inputs":
        named = {}
        for label, place in config.paths().items():
            if place:
                fingerprint = fingerprints.of_weights if _key(label) == _WEIGHTS else fingerprints.of_contents
                named[label] = NamedFile(place, fingerprint(place))
                if _key(label) == _WEIGHTS:
                    named[f"{label}{_BESIDE_WEIGHTS}"] = NamedFile(place, fingerprints.of_model_settings(place))
        return cls(flatten(asdict(config)), named)


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}: {self.before} then, {self.after} now"


def run_of_config(recipe: str) -> RunFolder | None:
    """Return the run whose `config.yaml` this recipe is, if any."""
    folder = RunFolder(Path(recipe).expanduser().parent)
    return folder if Path(recipe).name == folder.config_file.name and folder.is_run() else None


def load(recipe: str, overrides: Sequence[str], complete: Callable[[Config], None] = lambda config: None) -> Config:
    """Load the settings for `triga train`. If they name a folder that holds a run, they are fitted to it.

    `complete` may change them just before they are checked.
    """
    config, typed = recipes.build(recipe, overrides), typed_keys(overrides)
    if (holder := run_of_config(recipe)) is not None:
        _find_moved_files(config, holder, typed)
        config.run.dir = config.run.dir if "run.dir" in typed else str(holder.path)
    if config.run.dir and (folder := RunFolder(Path(config.run.dir))).has_results():
        _keep_format_1_behaviour(config, folder, typed)
    complete(config)
    recipes.validate(config)
    return config


def open_run(
    folder: RunFolder, overrides: Sequence[str], validate: Callable[[Config], None] = recipes.validate
) -> Config:
    """Load a run's settings to evaluate, export or serve it. Its files are checked against their fingerprints.

    The settings are checked only if they are overridden, so that a run opens after its data has gone.
    """
    config, typed = recipes.build(str(folder.config_file), overrides), typed_keys(overrides)
    _find_moved_files(config, folder, typed)
    _keep_format_1_behaviour(config, folder, typed)
    config.run.dir = str(folder.path)
    if overrides:
        validate(config)
    before, now = _stored_inputs(folder), Inputs.of(config)
    _refuse_other_weights(folder, before, now)
    for label in _edited(before, now):
        if _key(label) not in typed:
            log.warning(f"{label}: {now.files[label].place} has changed since the run was trained with it.")
    return config


@contextmanager
def explaining_relative_paths(folder: RunFolder) -> Iterator[None]:
    """Add to any `UserError` the working folder from which the run was last trained, if that is not this one."""
    try:
        yield
    except UserError as error:
        if (started := folder.identity()["cwd"]) == str(Path.cwd()):
            raise
        raise UserError(f"{error}\nAny relative path in the run's config.yaml was given from {started}.") from None


def check(config: Config, folder: RunFolder) -> list[Change]:
    """Return how the run in `folder` is about to change. Refuse if `config` is another run's. Nothing is written."""
    if not folder.is_run():
        folder.check_vacant()
        return []
    folder.identity()
    if not folder.has_results():
        return []
    before, now = _stored_inputs(folder), Inputs.of(config)
    changes = [
        Change(key, before.settings.get(key), now.settings.get(key))
        for key in sorted(before.settings.keys() | now.settings.keys())
        if key != "run.dir" and _differ(before.settings.get(key), now.settings.get(key))
    ]
    identity = config.identity_keys()
    if refused := [each for each in changes if each.key in identity and not _only_moved(each, before, now, folder)]:
        listed = "".join(f"\n  {change}" for change in refused[:8])
        raise UserError(
            f"{folder.path} holds a different run, with another task, model or algorithm:{listed}\n"
            "Repeat its command, or choose another run.dir."
        )
    _refuse_other_weights(folder, before, now)
    _refuse_lost_checkpoints(folder, before)
    if (folder.latest() or 0) > config.run.steps:
        raise UserError(f"{folder.path} is already at step {folder.latest()}, past run.steps={config.run.steps}.")
    for label in _edited(before, now):
        old, new = before.files[label], now.files[label]
        changes.append(Change(f"contents of {label}", old.fingerprint, f"{new.fingerprint} in {new.place}"))
    return changes


def begin(config: Config, folder: RunFolder, changes: Sequence[Change]) -> None:
    """Record the run's settings and their changes, and set aside whatever came after its last checkpoint."""
    known, step = folder.identity() if folder.is_run() else {}, folder.latest() or 0
    earlier = [change | {"step": min(change["step"], step)} for change in known.get("changes", [])]
    inputs = Inputs.of(config)
    folder.write_identity(
        id=known["id"] if known and not _is_copy(folder) else uuid.uuid4().hex,
        cwd=str(Path.cwd()),
        first_format=_first_format(folder) if folder.has_results() else FORMAT,
        changes=earlier + [{"step": step, **change._asdict()} for change in changes],
        files={label: named._asdict() for label, named in inputs.files.items()},
        settings=inputs.settings,
    )
    files.write_atomically(folder.config_file, recipes.dump(config))
    folder.rewind(folder.latest())
    if changes:
        progress.say(f"Changed after step {step}: {'; '.join(map(str, changes))}.")


def _differ(before: Any, after: Any) -> bool:
    """Return whether a setting has changed.

    A dictionary is a key of its own only while it is empty. Values are compared as `run.json` holds them.
    """
    old, new = (json.loads(files.to_json(value)) for value in (before, after))
    return old != new and not (old in ({}, None) and new in ({}, None))


def _key(label: str) -> str:
    """Return the setting that a label of `Config.paths`, such as `tools[1]`, belongs to."""
    return re.split(r"[\[']", label)[0]


def _first_format(folder: RunFolder) -> int:
    return folder.identity().get("first_format", 1)


def _written_settings(folder: RunFolder) -> dict[str, Any]:
    """Return the keys that `config.yaml` itself has, without the defaults of any that are newer than it."""
    try:
        return flatten(yaml.safe_load(folder.config_file.read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise UserError(f"{folder.config_file} is damaged or missing: {error}") from None


def _stored_inputs(folder: RunFolder) -> Inputs:
    """Return the settings and files that a stored run last had.

    Keys that are newer than the run get their defaults. Format 1 has no fingerprints, so today's stand in.
    """
    known, stored = folder.identity(), recipes.build(str(folder.config_file))
    _keep_format_1_behaviour(stored, folder, (), quietly=True)
    if known["format"] == 1:
        return Inputs.of(stored)
    written = _written_settings(folder)
    defaults = {key: value for key, value in flatten(asdict(stored)).items() if key not in written}
    return Inputs(defaults | known["settings"], {label: NamedFile(**each) for label, each in known["files"].items()})


def _keep_format_1_behaviour(
    config: Config, folder: RunFolder, typed: Collection[str], *, quietly: bool = False
) -> None:
    """Give a run of format 1 the settings that it began with, and any run those that its missing keys stood for.

    A recipe or a default may have been corrected since a run began. The run keeps what it had, unless told.
    """
    written, implied = _written_settings(folder), config.format_1_values()
    for group, component in (("env", config.env), ("policy", config.policy)):
        if written.get(f"{group}.name") == component.name:
            implied |= {f"{group}.{name}": value for name, value in component.format_1_values.items()}
    if _first_format(folder) > 1:
        implied = {key: value for key, value in implied.items() if key not in written}
    for key, value in implied.items():
        section, name = getattr(config, key.partition(".")[0]), key.partition(".")[2]
        had, offered = written.get(key, value), getattr(section, name)
        if key not in typed and had != offered:
            setattr(section, name, had)
            if not quietly and offered != getattr(type(section), name):
                log.warning(f"this run began with {key}={had}, and keeps it. To change, add {key}={offered}.")


def _last_place(folder: RunFolder) -> tuple[Path, Path]:
    """Return the working folder and the run's folder, as they were when it was last trained."""
    known = folder.identity()
    run_dir = (known.get("settings") or _written_settings(folder)).get("run.dir") or "."
    return Path(known["cwd"]), Path(known["cwd"]) / Path(str(run_dir)).expanduser()


def _is_copy(folder: RunFolder) -> bool:
    """Return whether this folder is a copy of a run that is still where it was.

    A copy needs an id of its own, or a tracker would draw it over the original.
    """
    original = _last_place(folder)[1] if folder.has_results() else folder.path
    return RunFolder(original).is_run() and not original.samefile(folder.path)


def _relocated(place: str, folder: RunFolder) -> str:
    """Return where a path that the run was given is now, as seen from here.

    A run at /old/runs/a was trained from /old on data/x.csv. If it is now at /new/runs/a, the file is looked for at
    /new/data/x.csv, then at /old/data/x.csv, and only then from the current folder, which may have another of that
    name. Format 1 read it from the current folder, and still looks there first.
    """
    path = Path(place).expanduser()
    old_cwd, old_run = _last_place(folder)
    reads_from_here = path.is_absolute() or old_cwd == Path.cwd() or folder.identity()["format"] == 1
    if path.exists() and reads_from_here:
        return place
    from_run = os.path.relpath(old_cwd / path, old_run)
    for candidate in (Path(os.path.normpath(folder.path.absolute() / from_run)), old_cwd / path):
        if os.path.exists(candidate):  # noqa: PTH110  It does not raise where permission is denied.
            if path.exists() and path.samefile(candidate):
                return place
            return str(candidate) if path.is_absolute() else os.path.relpath(candidate)
    return place


def _find_moved_files(config: Config, folder: RunFolder, typed: Collection[str]) -> None:
    """Point a stored config's paths at where their files are now."""
    for label, place in config.paths().items():
        if not place or _key(label) in typed or (found := _relocated(place, folder)) == place:
            continue
        *sections, name = _key(label).split(".")
        section = reduce(getattr, sections, config)
        value = getattr(section, name)
        if isinstance(value, list):
            index = int(label.partition("[")[2].removesuffix("]"))
            value[index] = value[index].replace(place, found, 1)
        elif label.endswith("adapter"):  # It comes last in BASE+ADAPTER.
            setattr(section, name, value.removesuffix(place) + found)
        else:
            setattr(section, name, value.replace(place, found, 1))


def _only_moved(change: Change, before: Inputs, now: Inputs, folder: RunFolder) -> bool:
    """Whether a setting names the same files as before, by other paths."""
    old_value, new_value = str(change.before), str(change.after)
    for label in sorted(label for label in before.files.keys() & now.files.keys() if _key(label) == change.key):
        old, new = before.files[label], now.files[label]
        old_path, new_path = Path(_relocated(old.place, folder)).expanduser(), Path(new.place).expanduser()
        same_contents = old.fingerprint is not None and old.fingerprint == new.fingerprint
        same_path = old_path.exists() and old_path.resolve() == new_path.resolve()
        same_name = not old_path.exists() and old_path.name == new_path.name and new_path.exists()
        if same_contents or same_path or same_name:
            old_value, new_value = old_value.replace(old.place, "", 1), new_value.replace(new.place, "", 1)
    return old_value == new_value


def _edited(before: Inputs, now: Inputs) -> list[str]:
    """Return the labels of the files whose contents are known to differ."""
    labels = sorted(before.files.keys() & now.files.keys())
    pairs = {label: (before.files[label].fingerprint, now.files[label].fingerprint) for label in labels}
    return [label for label, (old, new) in pairs.items() if old and new and old != new]


def _refuse_other_weights(folder: RunFolder, before: Inputs, now: Inputs) -> None:
    for label in _edited(before, now):
        if _key(label) == _WEIGHTS and not label.endswith(_BESIDE_WEIGHTS):
            raise UserError(
                f"{label}: the weights in {now.files[label].place} are not those that {folder.path} was trained from, "
                "so its checkpoints would give another model. Set policy.path to the original weights. To use these "
                f"all the same, remove that entry under `files` in {folder.path / 'run.json'}."
            )


def _refuse_lost_checkpoints(folder: RunFolder, before: Inputs) -> None:
    """Refuse to start a run again if its checkpoints have been deleted.

    A run that was killed before its first save may start again. One whose checkpoints were deleted may not.
    """
    reached = max((line["step"] for line in folder.metrics()), default=0)
    first_save = min(before.settings["run.save_every"] or before.settings["run.steps"], before.settings["run.steps"])
    if not folder.checkpoints.exists() and reached >= max(1, first_save):
        raise UserError(
            f"{folder.path} has results up to step {reached}, but {folder.checkpoints} is gone, so it cannot go on. "
            "Put that folder back, or choose another run.dir to start again."
        )
