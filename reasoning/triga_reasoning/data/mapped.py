"""A training set that is too large to load. A row becomes a `Problem` only when it is asked for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from triga_reasoning.data import rows
from triga_reasoning.data.columns import ReadOptions
from triga_reasoning.data.problem import Problem
from triga_reasoning.data.sequences import Coded, Joined, Numbered


class DataFile(NamedTuple):
    path: Path
    prefix: str
    """What the names of its problems begin with."""
    source: str
    """The short name of its source, if the split has several."""


class MappedProblems:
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

    def read(self, index: int) -> Problem | None:
        """Return a row's problem, or None if it is empty or has no single answer. A bad row is an error."""
        part, inside = self.names.locate(index)
        file, (line, columns) = self._files[part], self._rows[part][inside]
        if rows.is_empty(columns):
            return None
        problem = rows.problem(file.path, file.prefix, str(line), columns, self._options, is_first=index == 0)
        return problem and replace(problem, source=file.source)
