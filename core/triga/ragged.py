"""Flat tensors with offsets, and tables of them.

Offsets are [segments + 1] and start at 0: segment i covers elements offsets[i] to offsets[i + 1].
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triga.device import upload


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def segment_ids(offsets: Tensor) -> Tensor:
    """Return the segment of each element."""
    return torch.repeat_interleave(offsets.diff())


def segment_elements(offsets: Tensor, segments: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Return the indices of the elements of `segments`, in that order.

    With `lengths`, only that many are taken from the start of each segment.
    """
    chosen = offsets_of(offsets.diff()[segments] if lengths is None else lengths)
    shift = (offsets[segments] - chosen[:-1])[segment_ids(chosen)]
    return shift + torch.arange(len(shift), device=shift.device)


def segment_sum(values: Tensor, offsets: Tensor) -> Tensor:
    return values.new_zeros(len(offsets) - 1).index_add(0, segment_ids(offsets), values)


@dataclass(frozen=True)
class Ragged:
    """Rows of unequal length, without padding."""

    values: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, values: Tensor, lengths: Tensor) -> "Ragged":
        return cls(values, offsets_of(lengths))

    @classmethod
    def from_padded(cls, padded: Tensor, lengths: Tensor) -> "Ragged":
        """Take the first lengths[i] entries of each row of a padded [rows, width] tensor."""
        return cls.of(padded[torch.arange(padded.shape[1], device=lengths.device) < lengths[:, None]], lengths)

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: Tensor) -> "Ragged":
        """Select rows, by index or by mask."""
        rows = torch.arange(len(self), device=self.offsets.device)[rows]
        elements = upload(segment_elements(self.offsets, rows), self.values.device)
        return Ragged.of(self.values[elements], self.lengths[rows])

    def head(self, lengths: Tensor) -> "Ragged":
        """Keep only the first lengths[i] entries of each row."""
        if torch.equal(lengths, self.lengths):
            return self
        rows = torch.arange(len(self), device=lengths.device)
        return Ragged.of(self.values[segment_elements(self.offsets, rows, lengths)], lengths)

    def padded(self, width: int | None = None, *, left: bool = False) -> tuple[Tensor, Tensor]:
        """Return the rows padded with zeros to [rows, width, ...], and a [rows, width] mask that is true at their
        entries.

        The second is on the device of the offsets, which may be the host while the values are on a GPU.
        """
        lengths = self.lengths[:, None]
        width = int(lengths.max()) if width is None else width
        places = torch.arange(width, device=lengths.device)
        if left:
            places = places - (width - lengths)
        valid = (places >= 0) & (places < lengths)
        zeroed = torch.cat([self.values, self.values.new_zeros(1, *self.values.shape[1:])])
        sources = torch.where(valid, self.offsets[:-1, None] + places, -1)
        return zeroed[upload(sources, zeroed.device)], valid

    def to(self, device: torch.device | str) -> "Ragged":
        return Ragged(upload(self.values, device), upload(self.offsets, device))

    def tuples(self) -> list[tuple[int, ...]]:
        """Return the rows on the host, hashable, so that equal ones can be found."""
        return [tuple(row.tolist()) for row in self.values.cpu().split(self.lengths.tolist())]


Column = Tensor | Ragged
Columns = dict[str, Any]
"""Columns, dense or ragged, with the same number of rows. A table with no rows may have no columns."""


def take(table: Mapping[str, Any], rows: Tensor | slice) -> Columns:
    return {name: _rows_of(column, rows) for name, column in table.items()}


def take_from_all(tables: Sequence[Mapping[str, Any]], rows: Tensor) -> Columns:
    """Return `take(concat(tables), rows)`, and copy each frame only once."""
    present = [table for table in tables if table]
    taken: Columns = {}
    for name, first in present[0].items() if present else ():
        parts = [table[name] for table in present]
        if _are_frames(first) and len(rows):
            frames = [frame for part in parts for frame in part]
            taken[name] = torch.stack([frames[row] for row in rows.tolist()])
        else:
            taken[name] = _cat(parts)[rows]
    return taken


def _rows_of(column: Any, rows: Tensor | slice) -> Column:
    """Indexing would copy a frame byte by byte, which takes several times as long as `index_select`."""
    if not (_are_frames(column) and isinstance(rows, Tensor) and rows.is_cpu and rows.dim() == 1):
        return column[rows]
    return column.index_select(0, rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows)


def _are_frames(column: Any) -> bool:
    """Whether a column holds frames on the host."""
    return isinstance(column, Tensor) and column.is_cpu and column.dtype == torch.uint8 and column.dim() > 2


def move(table: Mapping[str, Any], device: torch.device | str) -> Columns:
    return {name: upload(c, device) if isinstance(c, Tensor) else c.to(device) for name, c in table.items()}


def size(table: Mapping[str, Column]) -> int:
    return len(next(iter(table.values()), ()))


def concat(tables: Iterable[Mapping[str, Any]]) -> Columns:
    present = [table for table in tables if table]
    return {name: _cat([table[name] for table in present]) for name in (present[0] if present else ())}


def with_same_columns(tables: Sequence[Columns]) -> list[Columns]:
    """Give each table a column of NaNs for each one that only others have."""
    columns = {name: column for table in tables for name, column in table.items()}
    return [
        {
            name: table[name] if name in table else like.new_full((size(table),), torch.nan)
            for name, like in columns.items()
        }
        for table in tables
    ]


def _cat(columns: Sequence[Any]) -> Column:
    if isinstance(columns[0], Ragged):
        return Ragged.of(torch.cat([c.values for c in columns]), torch.cat([c.lengths for c in columns]))
    return torch.cat(list(columns))


def device_of(column: Column) -> torch.device:
    return (column if isinstance(column, Tensor) else column.values).device
