"""A replay buffer: the newest rows of a table, in a bounded amount of host memory."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from triga.ragged import Column, Columns, Ragged, move, size
from triga.results import files
from triga.training import store
from triga_envs import UserError

_FOLDER, _INDEX = "replay", "index.json"
_FORMAT = 1
_LENGTHS = "/lengths"
_FEW_SEGMENTS = 8
_LONGEST_ROW = 512
"""Each row of a ragged column is given room for this many entries."""


class ReplayBuffer:
    """The newest rows of a table, in a bounded amount of host memory.

    Rows are numbered in the order of their arrival, and never change. It holds those from `start` up to `stop`.

    Its memory doubles as it fills, up to the limit. `extra_row_bytes` is what its owner keeps elsewhere for each row,
    which counts against the limit too.

    A checkpoint has a file for each segment of rows. Those that an earlier checkpoint has too are hard links, so a save
    writes little but the new rows, and yet no checkpoint depends on another. Beyond a few segments, the new rows
    take in those before them that are no larger, so that the files grow only with the logarithm of the saves.
    """

    def __init__(self, limit_gb: float, extra_row_bytes: int = 0) -> None:
        if limit_gb > (memory_gb := psutil.virtual_memory().total / 1e9):
            raise UserError(f"replay.limit_gb={limit_gb:g} is more than the {memory_gb:.1f} GB of the trainer's node.")
        self._limit_gb, self._extra_row_bytes = limit_gb, extra_row_bytes
        self._columns: dict[str, Tensor] = {}
        self.start = self.stop = self.capacity = self._row_bytes = 0
        self._committed = 0
        self._segments: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def names(self) -> tuple[str, ...]:
        """The names of its columns, in alphabetical order."""
        return tuple(sorted(name for name in self._columns if not name.endswith(_LENGTHS)))

    @property
    def nbytes(self) -> int:
        return len(self) * self._row_bytes

    def metrics(self) -> dict[str, float]:
        return {"replay/decisions": len(self), "replay/gb": self.nbytes / 1e9}

    def append(self, rows: Columns) -> None:
        """Add rows, in place of the oldest if it is full. It must have room for twice as many."""
        dense = {key: part for name, column in move(rows, "cpu").items() for key, part in _dense(name, column)}
        self._allocate(dense)
        if 2 * size(dense) > self.capacity:
            raise UserError(
                f"replay.limit_gb={self._limit_gb:g} holds {self.capacity:,} decisions, and must hold two steps' of "
                f"{size(dense):,} each. Raise it to {3 * size(dense) * self._row_bytes / 1e9:.2g} or more."
            )
        self._write(dense)

    def rows(self, numbers: Tensor, names: tuple[str, ...] = ()) -> Columns:
        """Return the rows with these numbers: all their columns, or only those that are named."""
        places, found = numbers % self.capacity, {}
        for name in names or self.names:
            values, lengths = self._columns[name].index_select(0, places), self._columns.get(name + _LENGTHS)
            found[name] = values if lengths is None else Ragged.from_padded(values, lengths[places])
        return found

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Return the numbers of `count` rows, drawn evenly and with replacement."""
        return torch.randint(self.start, self.stop, (count,), generator=generator)

    def with_room(self, column: Tensor, stop: int) -> Tensor:
        """Return a column that has a place for every row up to `stop`: this one, or a longer copy."""
        if len(column) >= min(stop, self.capacity):
            return column
        longer = column.new_empty(min(2 * stop, self.capacity), *column.shape[1:])
        longer[: len(column)] = column
        return longer

    def commit(self) -> None:
        """Count the rows so far as part of a finished step. A later step's are collected again after a resume."""
        self._committed = self.stop

    def save(self, checkpoint: Path) -> None:
        folder = checkpoint / _FOLDER
        with files.writing(folder):
            folder.mkdir(exist_ok=True)
        earlier = sorted(checkpoint.parent.glob(f"step_*/{_FOLDER}"))
        kept = [(start, stop) for start, stop in self._segments if stop > self.start]
        first_new = kept[-1][1] if kept else self.start
        while len(kept) > _FEW_SEGMENTS and self._committed - first_new >= kept[-1][1] - kept[-1][0]:
            first_new = kept.pop()[0]
        segments = []
        for start, stop in (*kept, (first_new, self._committed)):
            if stop <= max(start, self.start):
                continue
            if start >= first_new or not _link(_file_name(start, stop), earlier, folder):
                start = max(start, self.start)
                self._save_segment(folder / _file_name(start, stop), start, stop)
            segments.append((start, stop))
        index = {"format": _FORMAT, "start": min(self.start, self._committed), "segments": segments}
        files.write_atomically(folder / _INDEX, files.to_json(index) + "\n")
        files.sync(folder)
        self._segments = segments

    def restore(self, checkpoint: Path) -> None:
        """Load a checkpoint's rows. If the limit has been lowered since, the newest of them are kept."""
        folder = checkpoint / _FOLDER
        index = files.read_versioned(folder / _INDEX, _FORMAT)
        self._segments = [(start, stop) for start, stop in index["segments"]]
        self.start = self.stop = index["start"]
        for start, stop in self._segments:
            with store.reading(checkpoint):
                stored = store.read(folder / _file_name(start, stop))
            self._allocate(stored)
            first = max(self.stop, stop - self.capacity)
            self.stop = first
            self._write({name: column[first - start :] for name, column in stored.items()})
        self.commit()

    def _allocate(self, rows: dict[str, Tensor]) -> None:
        if not self._columns:
            self._row_bytes = self._extra_row_bytes + sum(column[0].nbytes for column in rows.values())
            self.capacity = max(1, int(self._limit_gb * 1e9 // self._row_bytes))
            self._columns = {name: column.new_empty(0, *column.shape[1:]) for name, column in rows.items()}
        held, given = (
            {name: list(column.shape[1:]) for name, column in each.items()} for each in (self._columns, rows)
        )
        if held != given:
            raise UserError(f"the replay buffer holds rows of {held}, and the run now gives {given}.")

    def _write(self, rows: dict[str, Tensor]) -> None:
        places = torch.arange(self.stop, self.stop + size(rows)) % self.capacity
        self.start = max(self.start, self.stop + size(rows) - self.capacity)
        for name, column in rows.items():
            self._columns[name] = self.with_room(self._columns[name], self.stop + size(rows))
            self._columns[name][places] = column
        self.stop += size(rows)

    def _save_segment(self, path: Path, start: int, stop: int) -> None:
        """Write some rows straight from where they lie, which is in two parts if they wrap around the end."""
        first, count = start % self.capacity, stop - start
        parts = (slice(first, first + count), slice(max(0, first + count - self.capacity)))
        store.write_joined(path, {name: [column[part] for part in parts] for name, column in self._columns.items()})


def _dense(name: str, column: Column) -> Iterator[tuple[str, Tensor]]:
    """Yield a column as it is stored. A ragged one is padded, and has its lengths beside it."""
    if isinstance(column, Tensor):
        yield name, column
        return
    if (longest := int(column.lengths.max())) > _LONGEST_ROW:
        raise UserError(f"a `{name}` has {longest} entries, and the replay buffer takes at most {_LONGEST_ROW}.")
    yield name, column.padded(_LONGEST_ROW)[0]
    yield name + _LENGTHS, column.lengths


def _file_name(start: int, stop: int) -> str:
    return f"rows_{start}_{stop}.safetensors"


def _link(name: str, sources: list[Path], folder: Path) -> bool:
    """Link a file from whichever of these folders has it. Return False if none has, or the file system cannot."""
    for source in sources:
        with suppress(OSError):
            os.link(source / name, folder / name)
            return True
    return False
