"""From a file's rows to problems."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triga import UserError
from triga_reasoning.data import answers, prompts
from triga_reasoning.data.columns import BadRow, ReadOptions, Row
from triga_reasoning.data.formats import files
from triga_reasoning.data.problem import Problem

log = logging.getLogger("triga.data")

MAX_ROW_BYTES = 32 * 2**20
"""The most bytes of text and images that a file may hold for one row."""


def problems(folder: Path, names: list[str], options: ReadOptions) -> list[Problem]:
    """Return the problems in these files of the folder. A bad row is an error that names it."""
    found, dropped = [], []
    for name in names:
        file = folder / name
        for place, row in _filled(file, options):
            try:
                found.append(_problem(f"{name}:{place}", row, options, file.parent))
            except answers.Undecided:
                dropped.append(f"{file}:{place}")
            except BadRow as fault:
                raise UserError(f"{file}:{place} {fault}") from None
    if dropped:
        total = len(found) + len(dropped)
        log.warning(f"dropped {len(dropped)} of {total} rows, which have no single answer. The first is {dropped[0]}.")
    if not found:
        raise UserError(f"{folder / names[0]} has no rows.")
    return found


def _filled(file: Path, options: ReadOptions) -> Iterator[tuple[str, Row]]:
    """Yield the rows that are not empty, each with its line, and its position too if it shares that line."""
    previous = None
    for position, (line, columns) in enumerate(files.rows(file, options), 1):
        if any(value.strip() if isinstance(value, str) else value is not None for value in columns.values()):
            yield f"{line} (row {position})" if line == previous else str(line), Row(columns)
        previous = line


def _problem(name: str, row: Row, options: ReadOptions, folder: Path) -> Problem:
    if (size := _size(row.columns)) > MAX_ROW_BYTES:
        raise BadRow(f"holds {size / 2**20:.1f} MiB, and a row may hold {MAX_ROW_BYTES / 2**20:g} MiB.")
    prompt = prompts.read(row, options, folder)
    answer = answers.read(row, options, prompt.text, prompt.reply)
    if not isinstance(extra_info := row.get("extra_info"), dict):
        images = prompts.image_columns(row, options)
        extra_info = {key: value for key, value in row.columns.items() if key not in images}
    return Problem(name, prompt.value, *answer, str(row.get("data_source") or ""), extra_info, prompt.images)


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    try:
        return len(value.encode()) if isinstance(value, str) else len(value) if isinstance(value, bytes) else 8
    except UnicodeEncodeError as error:
        raise BadRow(f"has {value[error.start]!a}, which is half of a character.") from None
