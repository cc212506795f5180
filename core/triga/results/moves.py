"""Finding a run's files after the run, the files or the working folder have moved."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

from triga.config import Config
from triga.results.folder import RunFolder
from triga.results.inputs import HIDDEN, Change, Inputs, key_of, referenced_values
from triga_envs import UserError


@contextmanager
def explaining_relative_paths(folder: RunFolder) -> Iterator[None]:
    """Add to any `UserError` the working folder from which the run was last trained, if that is not this one."""
    try:
        yield
    except UserError as error:
        if (started := folder.identity()["cwd"]) == str(Path.cwd()):
            raise
        raise UserError(f"{error}\nAny relative path in the run's config.yaml was given from {started}.") from None


def is_copy(folder: RunFolder) -> bool:
    """Return whether this folder is a copy of a run that is still where it was.

    A copy needs an id of its own, or a tracker would draw it over the original.
    """
    original = _last_place(folder)[1] if folder.has_results() else folder.path
    return RunFolder(original).is_run() and not original.samefile(folder.path)


def find_moved_files(config: Config, folder: RunFolder, typed: Collection[str]) -> None:
    """Point a stored config's paths at where their files are now. Those that were typed are right as they are."""
    given = {*typed, *referenced_values(config)}
    for label, place in config.paths().items():
        if not place or key_of(label) in given or (found := _relocated(place, folder)) == place:
            continue
        *sections, name = key_of(label).split(".")
        section = reduce(getattr, sections, config)
        value = getattr(section, name)
        if isinstance(value, list):
            index = int(label.partition("[")[2].removesuffix("]"))
            value[index] = value[index].replace(place, found, 1)
        elif label.endswith("adapter"):  # It comes last in BASE+ADAPTER.
            setattr(section, name, value.removesuffix(place) + found)
        else:
            setattr(section, name, value.replace(place, found, 1))


def only_moved(change: Change, before: Inputs, now: Inputs, folder: RunFolder) -> bool:
    """Whether a setting names the same files as before, by other paths."""
    labels = sorted(label for label in before.files.keys() & now.files.keys() if key_of(label) == change.key)
    pairs = [(before.files[label], now.files[label]) for label in labels]
    if change.before == HIDDEN:
        return bool(pairs) and all(old.fingerprint and old.fingerprint == new.fingerprint for old, new in pairs)
    old_value, new_value = str(change.before), str(change.after)
    for old, new in pairs:
        old_path, new_path = Path(_relocated(old.place, folder)).expanduser(), Path(new.place).expanduser()
        same_contents = old.fingerprint is not None and old.fingerprint == new.fingerprint
        same_path = old_path.exists() and old_path.resolve() == new_path.resolve()
        same_name = not old_path.exists() and old_path.name == new_path.name and new_path.exists()
        if same_contents or same_path or same_name:
            old_value, new_value = old_value.replace(old.place, "", 1), new_value.replace(new.place, "", 1)
    return old_value == new_value


def _last_place(folder: RunFolder) -> tuple[Path, Path]:
    """Return the working folder and the run's folder, as they were when it was last trained."""
    known = folder.identity()
    return Path(known["cwd"]), Path(known["cwd"]) / Path(known["folder"]).expanduser()


def _relocated(place: str, folder: RunFolder) -> str:
    """Return where a path that the run was given is now, as seen from here.

    A run at /old/runs/a was trained from /old on data/x.csv. If it is now at /new/runs/a, the file is looked for at
    /new/data/x.csv, then at /old/data/x.csv, and only then from the current folder, which may have another of that
    name.
    """
    path = Path(place).expanduser()
    old_cwd, old_run = _last_place(folder)
    if path.exists() and (path.is_absolute() or old_cwd == Path.cwd()):
        return place
    from_run = os.path.relpath(old_cwd / path, old_run)
    for candidate in (Path(os.path.normpath(folder.path.absolute() / from_run)), old_cwd / path):
        if os.path.exists(candidate):  # noqa: PTH110  It does not raise where permission is denied.
            if path.exists() and path.samefile(candidate):
                return place
            return str(candidate) if path.is_absolute() else os.path.relpath(candidate)
    return place
