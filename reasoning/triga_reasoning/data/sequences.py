"""Sequences with an entry for each of millions of rows, which stay small in memory and between processes."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)


@dataclass(frozen=True)
class Coded(Sequence[T]):
    """A few distinct values, and the index of one for each entry."""

    values: Sequence[T]
    codes: np.ndarray

    @staticmethod
    def of(entries: Iterable[H]) -> "Coded[H]":
        numbers: dict[H, int] = {}
        codes = [numbers.setdefault(entry, len(numbers)) for entry in entries]
        return Coded(list(numbers), np.array(codes, np.min_scalar_type(len(numbers))))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> Any:
        return self.values[self.codes[index]]


@dataclass(frozen=True)
class Numbered(Sequence[str]):
    """The names "PREFIX1", "PREFIX2" and so on."""

    prefix: str
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return f"{self.prefix}{range(self.length)[index] + 1}"


class Joined(Sequence[T]):
    """Several sequences, one after another."""

    def __init__(self, *parts: Sequence[T]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Any:
        part, inside = self.locate(index)
        return self._parts[part][inside]

    def locate(self, index: int) -> tuple[int, int]:
        """Return the part that holds an entry, and the entry's index in that."""
        index = range(len(self))[index]
        part = int(self._starts.searchsorted(index, "right")) - 1
        return part, index - int(self._starts[part])
