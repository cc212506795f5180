"""A file's rows as an uncompressed Arrow file in the user's cache folder, which every worker maps into its memory."""

import fcntl
import hashlib
import itertools
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from triga import UserError
from triga.run.files import writing
from triga_envs.machine import cache_folder
from triga_reasoning.data.columns import ReadOptions, fold
from triga_reasoning.data.formats import files
from triga_reasoning.data.sequences import Coded

_BATCH_ROWS = 1024
_PIECE_BYTES = 2**20
_TEXT_SCHEMA = pa.schema({"line": pa.int64(), "json": pa.large_string(), "data_source": pa.string()})
_LAYOUT = 1
"""A part of each cached file's name, to be incremented whenever their layout changes."""


def estimate_rows(file: Path) -> int:
    """Count a file's rows without parsing it. For text that is its lines, which may be too many."""
    try:
        if file.suffix.lower() == ".parquet":
            return pq.read_metadata(file).num_rows
        if file.suffix.lower() == ".arrow":
            return len(_MappedTable(file).table)
        is_json = file.suffix.lower() == ".json"
        if is_json and file.stat().st_size < _PIECE_BYTES:
            return 1  # Some data sets have such a file for each problem.
        with file.open("rb") as stream:  # An array may lie on one line.
            return sum(
                piece.count(b"}" if is_json else b"\n") for piece in iter(lambda: stream.read(_PIECE_BYTES), b"")
            )
    except (pa.ArrowException, OSError, ValueError):
        return 0  # Reading it says what is wrong.


class MappedRows:
    def __init__(self, file: Path, options: ReadOptions) -> None:
        self._file = file
        self._is_text = file.suffix.lower() not in (".parquet", ".arrow")
        self._mapped = _MappedTable(file if file.suffix.lower() == ".arrow" else _cached(file, options))
        self._table = self._mapped.table

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> tuple[int, dict[str, Any]]:
        """Return what `files.rows` yields at this index."""
        (row,) = files.arrow_values(self._table.slice(index, 1))
        self._mapped.release_pages()
        if self._is_text:
            return row["line"], json.loads(row["json"])
        return index + 1, files.with_image(self._file, row)

    def data_sources(self) -> Coded[str]:
        name = _data_source_column(self._table.column_names)
        if name is None or pa.types.is_nested(self._table[name].type):
            return Coded([""], np.zeros(len(self), np.uint8))
        numbers: dict[str, int] = {}
        codes = [np.zeros(0, np.int32)]
        for chunk in self._table[name].chunks:
            encoded = chunk.cast(pa.large_string()).fill_null("").dictionary_encode()
            known = [numbers.setdefault(value, len(numbers)) for value in encoded.dictionary.to_pylist()]
            codes.append(np.array(known, np.int32)[encoded.indices.to_numpy()])
            self._mapped.release_pages()
        return Coded(list(numbers), np.concatenate(codes))


class _MappedTable:
    """An Arrow stream, whose `table` points into the mapped file."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        reader, batches = pa.ipc.open_stream(pa.py_buffer(self._memory)), []
        for batch in reader:
            batches.append(batch)
            self.release_pages()
        self.table = pa.Table.from_batches(batches, reader.schema)

    def release_pages(self) -> None:
        """Leave what has been read to the page cache. One read can map megabytes, which would count as ours."""
        self._memory.madvise(mmap.MADV_DONTNEED)


def _cached(file: Path, options: ReadOptions) -> Path:
    """Return the file's copy. One process writes it while the others wait, and it replaces those of older contents."""
    status = file.stat()
    parsing = (options.question_key, options.answer_key, options.decimal_comma)
    cache = cache_folder() / "data"
    folder = cache / _digest(str(file.resolve()))
    contents = _digest(_LAYOUT, status.st_size, status.st_mtime_ns)
    path = folder / f"{contents}-{_digest(parsing)}.arrow"
    if path.exists():
        return path
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("wb") as lock:
            with suppress(OSError):  # A network file system may have no locks. The rename is safe without one.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                for outdated in folder.glob("*.*"):
                    if not outdated.name.startswith((contents, ".lock")):
                        outdated.unlink(missing_ok=True)
                _write(
                    _parquet_batches(file) if file.suffix.lower() == ".parquet" else _text_batches(file, options), path
                )
    return path


def _write(batches: Iterator[Any], path: Path) -> None:
    """Write record batches, of which the first may be empty and gives the schema."""
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        first = next(batches)
        with pa.ipc.new_stream(str(partial), first.schema) as writer:
            for batch in itertools.chain([first], batches):
                writer.write_batch(batch)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _parquet_batches(file: Path) -> Iterator[Any]:
    try:
        # With a buffer, a row group is not read whole.
        parquet = pq.ParquetFile(pa.OSFile(str(file)), buffer_size=_PIECE_BYTES, pre_buffer=False)
        yield pa.RecordBatch.from_pylist([], parquet.schema_arrow)
        yield from parquet.iter_batches(_BATCH_ROWS, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} cannot be read as parquet: {error}") from None


def _text_batches(file: Path, options: ReadOptions) -> Iterator[Any]:
    yield pa.RecordBatch.from_pylist([], _TEXT_SCHEMA)
    rows, encode = files.rows(file, options), json.JSONEncoder(default=str).encode
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        name = _data_source_column({name: None for _, row in batch for name in row})
        data_sources = [str(row.get(name or "") or "").encode(errors="replace") for _, row in batch]
        yield pa.record_batch(
            [[line for line, _ in batch], [encode(row) for _, row in batch], data_sources], _TEXT_SCHEMA
        )


def _data_source_column(names: Any) -> str | None:
    return next((name for name in names if fold(name) == fold("data_source")), None)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
