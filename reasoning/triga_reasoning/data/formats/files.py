"""The rows of one file, in any format."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triga import UserError
from triga_reasoning.data import cells
from triga_reasoning.data.columns import ReadOptions
from triga_reasoning.data.formats import table
from triga_reasoning.data.formats.textfile import json_rows

Rows = Iterator[tuple[int, dict[str, Any]]]

SUFFIXES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
"""Best first, for a folder that holds one file in several formats."""
SPREADSHEET_TEXT = ".txt"
"""A spreadsheet's "Unicode text" is a table. In a folder, such a file is more likely a note."""
DIAGRAM = "img_diagram.png"
"""The name of the image that Geometry3K keeps beside each problem's data.json."""


def rows(file: Path, options: ReadOptions) -> Rows:
    """Yield a file's rows, each with its line, or in a format without lines its position."""
    match file.suffix.lower():
        case ".parquet" | ".arrow":
            found = _arrow_rows(file)
        case ".jsonl" | ".ndjson" | ".json":
            found = _json_rows(file, options)
        case _:
            found = table.rows(file, options)
    if file.name == "data.json" or file.stem == "metadata":
        return ((line, with_image(file, row)) for line, row in found)
    return found


def with_image(file: Path, row: dict[str, Any]) -> dict[str, Any]:
    """Add the image that a row has by the layout of its folder, if it has one."""
    if file.name == "data.json" and file.with_name(DIAGRAM).is_file():
        return row | {"image": DIAGRAM}
    return {"image": row.get("file_name")} | row if file.stem == "metadata" else row  # the hub's "image folder"


def _json_rows(file: Path, options: ReadOptions) -> Rows:
    found = json_rows(str(file))
    first_two = list(itertools.islice(found, 2))
    if len(first_two) != 1:
        return itertools.chain(first_two, found)
    ((line, whole),) = first_two
    return ((line, row) for row in _unwrapped(whole, options))


def _unwrapped(whole: dict[str, Any], options: ReadOptions) -> list[dict[str, Any]]:
    """Return the rows of a JSON file that holds a single object.

    A file's only object is a row, or wraps the rows as in {"data": [...]}, or holds columns as pandas writes.
    """
    lists = [value for value in whole.values() if _all(value, dict)]
    questions = [value for name, value in whole.items() if options.is_question(name)]
    if len(lists) == 1 and "role" not in lists[0][0] and all(value is lists[0] for value in questions):
        return lists[0]
    columns = {name: dict(enumerate(value)) if isinstance(value, list) else value for name, value in whole.items()}
    if questions and _all(list(columns.values()), dict):
        index = next(column for name, column in columns.items() if options.is_question(name))
        if _all(list(index.values()), str) and all(column.keys() == index.keys() for column in columns.values()):
            return [{name: column[key] for name, column in columns.items()} for key in index]
    return [whole]


def _all(value: Any, kind: type) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _arrow_rows(file: Path) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    kind = file.suffix.lower().removeprefix(".")
    try:
        with pa.OSFile(str(file)) as stream:
            read = pq.ParquetFile(stream).read() if kind == "parquet" else pa.ipc.open_stream(stream).read_all()
        return enumerate(arrow_values(read), 1)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read as {kind}: {error}") from None


def arrow_values(read: Any) -> list[dict[str, Any]]:
    """Return the rows of an Arrow table."""
    import pyarrow as pa

    def values(column: Any) -> list[Any]:
        if pa.types.is_float32(column.type):  # by way of its digits, or 0.1 would be 0.10000000149011612
            return column.cast(pa.string()).cast(pa.float64()).to_pylist()
        if isinstance(column.type, pa.JsonType):
            return [text and json.loads(text) for text in column.to_pylist()]
        return column.to_pylist()

    names = read.column_names
    found = [dict(zip(names, row, strict=True)) for row in zip(*map(values, read.columns), strict=True)]
    return cells.without_padding(found) if "tools" in names or "tool_calls" in str(read.schema.types) else found
