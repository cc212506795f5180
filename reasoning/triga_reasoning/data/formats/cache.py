"""A file's rows as an uncompressed Arrow file in the user's cache folder, which every worker maps into its memory."""

import fcntl
import hashlib
import itertools
import json
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from triga import RunError, UserError
from triga.results.files import write_atomically, writing
from triga_envs.machine import cache_folder
from triga_reasoning.data.columns import ReadOptions, fold
from triga_reasoning.data.formats import files
from triga_reasoning.data.sequences import Coded

_BATCH_ROWS = 1024
_SCREENED_ROWS = 2**14
_PIECE_BYTES = 2**20
_TEXT_SCHEMA = pa.schema({"line": pa.int64(), "json": pa.large_string(), "data_source": pa.string()})
_LAYOUT = 2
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
    """A data file's rows, mapped into memory from their cached copy."""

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

    def pieces(self) -> Iterator[tuple[range, Any]]:
        """Yield runs of rows, each with its values as an Arrow array, or None if Arrow cannot hold them."""
        for start in range(0, len(self), _SCREENED_ROWS):
            piece = self._table.slice(start, _SCREENED_ROWS)
            try:
                rows = pa.array(map(json.loads, piece["json"].to_pylist())) if self._is_text else _as_struct(piece)
            except (pa.ArrowException, OverflowError, UnicodeError):
                rows = None
            yield range(start, start + len(piece)), rows
            self._mapped.release_pages()

    def remembered(self, question: Any, work_out: Callable[[], Any]) -> Any:
        """Return what `work_out` gives as JSON, which is kept for as long as the file and the question are the same."""
        folder, contents = _place(self._file)
        path = folder / f"{contents}-{_digest(question, version('triga'))}.json"
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        answer = work_out()
        with suppress(RunError):
            write_atomically(path, json.dumps(answer))
        return answer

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


def _as_struct(table: Any) -> Any:
    return table.to_struct_array().combine_chunks()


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


def _place(file: Path) -> tuple[Path, str]:
    """Return the folder for what is kept of a file, and how the names for its present contents begin."""
    status = file.stat()
    return cache_folder() / "data" / _digest(str(file.resolve())), _digest(_LAYOUT, status.st_size, status.st_mtime_ns)


def _cached(file: Path, options: ReadOptions) -> Path:
    """Return the file's copy. One process writes it while the others wait, and it replaces those of older contents."""
    folder, contents = _place(file)
    parsing = (options.question_key, options.answer_key, options.decimal_comma)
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
