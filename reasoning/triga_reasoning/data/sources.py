"""From what a setting names to the files that hold its rows."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from triga import UserError, pretrained
from triga_envs.errors import refuse_unless_allowed, suggest
from triga_reasoning.data import folders, generated, rows
from triga_reasoning.data.columns import ReadOptions
from triga_reasoning.data.formats.files import SPREADSHEET_TEXT, SUFFIXES
from triga_reasoning.data.problem import Problem

TRAIN, HELD_OUT = ("train",), ("test", "validation")
"""The splits that a folder stands for, best first."""

_HUB_NAME = re.compile(r"(modelscope:)?\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (*SUFFIXES, SPREADSHEET_TEXT)
_FETCHED = ["README.md", *(f"*{suffix}" for suffix in (*SUFFIXES, ".png", ".jpg", ".jpeg", ".webp"))]
"""The files that are downloaded of a data set. Its script is never among them."""


@dataclass(frozen=True)
class Source:
    """A file, a `generated:` set, or a folder or a hub's dataset with an optional :SUBSET, :SPLIT or :SUBSET/SPLIT."""

    key: str
    text: str
    allow: tuple[str, ...] = ()
    """`run.allow`."""

    def __str__(self) -> str:
        return f"{self.key}={self.text}"

    @cached_property
    def place(self) -> str:
        """The source's path or name, without its subset and split."""
        place, colon, _ = self.text.rpartition(":")
        whole = not colon or place in ("generated", "modelscope") or Path(self.text).expanduser().exists()
        return self.text if whole else place

    def check(self, splits: tuple[str, ...]) -> None:
        """Raise what can be told without a network and without reading a row."""
        path = Path(self.place).expanduser()
        if self.text.startswith("generated:"):
            if self.text not in generated.SETS:
                raise UserError(f"{self} is not a generated set. {suggest(self.text, generated.SETS)}")
        elif path.is_dir():
            self._choose(splits)
        elif path.exists():
            if path.suffix.lower() not in _FILE_SUFFIXES:
                raise UserError(f"{self} is not a {', '.join(SUFFIXES)} file. Save or unpack it as one of those.")
            if self.place != self.text:
                raise UserError(f"{self}: a file has no subsets or splits.")
        elif not self._is_dataset:
            beside = [str(other) for other in path.parent.glob("*") if other.suffix in SUFFIXES or other.is_dir()]
            raise UserError(f"{self}: there is no such local file. {suggest(str(path), beside)}".strip())

    def read(self, splits: tuple[str, ...], options: ReadOptions) -> list[Problem]:
        if self.text in generated.SETS:
            return generated.problems(self.text)
        self.check(splits)
        return rows.problems(*self.files(splits), options)

    def files(self, splits: tuple[str, ...]) -> tuple[Path, list[str]]:
        """Return a folder, and the files in it that hold the first of these splits that there is."""
        if self._is_dataset:
            split, names = self._choose(splits)
            if splits == TRAIN and split in HELD_OUT and split not in self._choice:
                reason = f"{self} has only a {split} split. To train on that, name it: {self.text}:{split}."
                refuse_unless_allowed("doubtful_data", self.allow, reason)
            return self._folder, names
        file = Path(self.place).expanduser()
        return file.parent, [file.name]

    def held_out(self, options: ReadOptions) -> list[Problem]:
        folder, names = self.held_out_files()
        return rows.problems(folder, names, options) if names else []

    def held_out_files(self) -> tuple[Path, list[str]]:
        """Return the test or validation split beside the one that is trained on. It has no files if there is none."""
        if not self._is_dataset:
            return Path(), []
        splits, (trained, _) = self._splits(TRAIN), self._choose(TRAIN)
        split = next((split for split in HELD_OUT if split in splits and split != trained), None)
        return self._folder, splits[split] if split else []

    @cached_property
    def _is_dataset(self) -> bool:
        path = Path(self.place).expanduser()
        named = _HUB_NAME.fullmatch(self.place) and path.suffix.lower() not in _FILE_SUFFIXES
        return path.is_dir() or bool(named and not path.exists())

    @cached_property
    def _folder(self) -> Path:
        return pretrained.fetch(self.key, self.place, _FETCHED, kind="dataset", allow=self.allow)

    @cached_property
    def _layout(self) -> folders.Layout:
        return folders.layout(self._folder)

    @property
    def _choice(self) -> list[str]:
        return [word for word in self.text[len(self.place) + 1 :].split("/") if word]

    def _splits(self, wanted: tuple[str, ...]) -> dict[str, list[str]]:
        """Return the files of the chosen subset, by split. `all` joins the subsets, unless one is called that."""
        subsets, default = self._layout
        if not subsets:
            raise UserError(
                f"{self} holds no {wanted[0]}.jsonl, nor any other {', '.join(SUFFIXES)} file. "
                "Triga neither runs a dataset's script nor unpacks its archives."
            )
        known = {"all", *subsets, *(split for splits in subsets.values() for split in splits)}
        if unknown := next((word for word in self._choice if word not in known), None):
            raise UserError(f"{self} has no subset or split {unknown}. {suggest(unknown, known)}")
        if named := next((word for word in self._choice if word in subsets), None):
            return subsets[named]
        if "all" in self._choice:
            joined: dict[str, list[str]] = {}
            for split, names in (item for splits in subsets.values() for item in splits.items()):
                joined[split] = list(dict.fromkeys(joined.get(split, []) + names))
            return joined
        fitting = [name for name in subsets if set(self._choice or wanted) & set(subsets[name])] or list(subsets)
        usual = (name for name in (default, "default", "main", "all") if name in fitting)
        if subset := fitting[0] if len(fitting) == 1 else next(usual, None):
            return subsets[subset]
        listed = ", ".join(fitting)
        raise UserError(
            f"{self} has the subsets {listed}. Choose as in {self.place}:{fitting[0]}, or {self.place}:all."
        )

    def _choose(self, wanted: tuple[str, ...]) -> tuple[str, list[str]]:
        """Return the split that is named, or else a wanted one, or else the only one, and its files."""
        splits = self._splits(wanted)
        named = [word for word in self._choice if word in splits or word not in ("all", *self._layout.subsets)]
        for split in named or [*wanted, *(splits if len(splits) == 1 else ())]:
            if split in splits:
                return split, splits[split]
        raise UserError(
            f"{self} has no {(named or wanted)[0]} split, but {', '.join(splits)}. "
            f"Name a file, or choose as in {self.place}:{next(iter(splits))}."
        )
