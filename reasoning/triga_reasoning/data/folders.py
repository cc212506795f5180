"""The subsets and splits of a dataset's folder."""

import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from triga import UserError
from triga_reasoning.data.formats.files import SUFFIXES
from triga_reasoning.data.formats.textfile import read_text

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
_NOT_DATA = re.compile(r"(dataset_(dict|infos?)|state|configuration|logic_form)\.json|cache-\w+\.arrow")
_SHARD = re.compile(r"-\d+-of-\d+.*|[-_. ]?(part|shard|chunk)?[-_. ]?(?<!\d)\d+$")
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


class Layout(NamedTuple):
    """The subsets and splits that a data set's folder has."""

    subsets: dict[str, dict[str, list[str]]]
    """Files relative to the folder, by subset and split."""
    default: str | None = None


def layout(folder: Path) -> Layout:
    """Find a folder's subsets and splits, as its README declares them, or else by the names of its files."""
    names = _data_files(folder)
    try:
        declared = _declared(folder / "README.md", names)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"{folder / 'README.md'} has front matter that cannot be read. Name a data file.") from None
    return declared if declared.subsets else _inferred(names)


def _data_files(folder: Path) -> list[str]:
    """List a folder's data files, with 2 sorted before 10."""
    found = glob.glob("**/*.*", root_dir=folder, recursive=True)  # noqa: PTH207, as it follows links and skips dot files
    paths = [path for path in map(Path, found) if path.suffix.lower() in SUFFIXES and (folder / path).is_file()]
    names = [path.as_posix() for path in paths if not _NOT_DATA.fullmatch(path.name)]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _declared(readme: Path, names: list[str]) -> Layout:
    """Return the hub's `configs`, less those whose files were not downloaded."""
    front = _FRONT_MATTER.match(read_text(str(readme))) if readme.is_file() else None
    subsets: dict[str, dict[str, list[str]]] = {}
    default = None
    for config in (front and (yaml.safe_load(front[1]) or {}).get("configs")) or ():
        subset = str(config.get("config_name", "default"))
        default = subset if config.get("default") else default
        for entry in _listed(config.get("data_files", [])):
            split, paths = (str(entry["split"]), entry["path"]) if isinstance(entry, dict) else ("train", entry)
            patterns = [Path(config.get("data_dir", ""), path).as_posix() for path in _listed(paths)]
            if matched := [name for name in names if any(_matches(name, pattern) for pattern in patterns)]:
                subsets.setdefault(subset, {}).setdefault(split, []).extend(matched)
    return Layout(subsets, default)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern.replace("**/", "*")) and ("**" in pattern or name.count("/") == pattern.count("/"))


def _inferred(names: list[str]) -> Layout:
    formats: dict[str, list[str]] = {}
    for name in names:
        formats.setdefault(name.rpartition(".")[0], []).append(name)
    places = {min(alike, key=_preference): _place(stem) for stem, alike in formats.items()}
    unnamed = ("default", "other" if any(places.values()) else "train")
    subsets: dict[str, dict[str, list[str]]] = {}
    for name, place in places.items():
        subset, split = place or unnamed
        subsets.setdefault(subset, {}).setdefault(split, []).append(name)
    return Layout(subsets)


def _preference(name: str) -> int:
    return SUFFIXES.index(Path(name).suffix.lower())


def _place(stem: str) -> tuple[str, str] | None:
    """Return the subset and the split of `main/train-00000-of-00002`, `train_socratic` or `train/algebra/1`."""
    parts = stem.split("/")
    for depth, part in enumerate(parts):
        words = re.findall(r"[^\W_]+", _SHARD.sub("", part.lower()))
        if split := next((word for word in words if word in _SPLITS), None):
            subset = "_".join(word for word in parts[:depth] + words if word not in (split, "data"))
            return subset or "default", _SPLITS[split]
    return None
