"""A training set that is too large to load. A row becomes a `Problem` only when it is asked for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from triga_reasoning.data import rows
from triga_reasoning.data.columns import ReadOptions
from triga_reasoning.data.problem import Problem
from triga_reasoning.data.sequences import Coded, Joined, Numbered

if TYPE_CHECKING:
    from triga_reasoning.data.formats.cache import MappedRows

_MOST_EXAMPLES = 200


class DataFile(NamedTuple):
    """One file of a large training set, with the names that its rows are reported under."""

    path: Path
    prefix: str
    """What the names of its problems begin with."""
    source: str
    """The short name of its source, if the split has several."""


class Checked(NamedTuple):
    """What checking a large training set has found."""

    examples: list[int]
    """Rows that stand for the different kinds."""
    held_out: list[int]
    """The rows that ask what a held-out one does."""


class MappedProblems:
    """The problems of a training set that is too large to load."""

    def __init__(self, files: Sequence[DataFile], options: ReadOptions) -> None:
        from triga_reasoning.data.formats.cache import MappedRows  # Arrow is slow to import.

        self._files, self._options = files, options
        self._rows = [MappedRows(file.path, options) for file in files]
        paired = list(zip(files, self._rows, strict=True))
        self.names = Joined(*(Numbered(f"{file.prefix}, row ", len(own)) for file, own in paired))
        values: list[tuple[str, str]] = []
        codes = []
        for file, own in paired:
            data_sources = own.data_sources()
            codes.append(len(values) + data_sources.codes.astype(np.int32))
            values += [(file.source, data_source) for data_source in data_sources.values]
        self.origins = Coded(values, np.concatenate(codes))
        """Each row's source and its `data_source`."""

    def __len__(self) -> int:
        return len(self.names)

    def check(self, held_out: Sequence[Problem]) -> Checked:
        """Raise for the first bad row, as loading them all would."""
        questions = sorted({text.strip() for problem in held_out for text in problem.asked})
        identities = {problem.identity for problem in held_out}
        checked, first = Checked([], []), 0
        for own in self._rows:
            question = (self._options, sorted(map(repr, identities)))
            examples, repeats = own.remembered(question, partial(self._check_file, first, own, questions, identities))
            checked.examples.extend(first + row for row in examples)
            checked.held_out.extend(first + row for row in repeats)
            first += len(own)
        return checked

    def _check_file(self, first: int, own: "MappedRows", questions: list[str], identities: set[Any]) -> Checked:
        from triga_reasoning.data.screening import Screen

        screen, read, repeats = Screen(self._options, questions), [], []
        for span, table in own.pieces():
            for row in span if table is None else (span.start + screen.rows_to_read(table)).tolist():
                if problem := self.read(first + row):
                    read.append(row)
                    repeats += [row] if problem.identity in identities else []
        return Checked(read[:_MOST_EXAMPLES], repeats)

    def read(self, index: int) -> Problem | None:
        """Return a row's problem, or None if it is empty or has no single answer. A bad row is an error."""
        part, inside = self.names.locate(index)
        file, (line, columns) = self._files[part], self._rows[part][inside]
        if rows.is_empty(columns):
            return None
        problem = rows.problem(file.path, file.prefix, str(line), columns, self._options, is_first=index == 0)
        return problem and replace(problem, source=file.source)
