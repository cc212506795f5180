"""Reading JSON rows from files as editors and exports leave them."""

import codecs
import json
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triga import UserError

log = logging.getLogger("triga.textfile")


def json_rows(source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSON Lines file, by line number, or of a JSON array, by position. `-` is standard input."""
    try:
        raw = sys.stdin.buffer.read() if source == "-" else Path(source).expanduser().read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UserError(f"{source} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(f"{source}:{line} is not UTF-8 text. Save the file as UTF-8.") from None

    if swallowed := re.search(r"(?<!\\)\\(boxed|frac|text)\{", text):
        line = text.count("\n", 0, swallowed.start()) + 1
        log.warning(
            f"{source}:{line} has \\{swallowed[1]} with one backslash, which JSON reads as a control character."
        )

    def parse(part: str, line: int) -> Any:
        try:
            return json.loads(part)
        except json.JSONDecodeError as error:
            raise UserError(f"{source}:{line + error.lineno - 1} is not valid JSON: {error.msg}.") from None

    rows: Iterator[tuple[int, Any]]
    if text.lstrip().startswith("["):
        rows = enumerate(parse(text, 1), 1)
    else:
        lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
        rows = ((number, parse(line, number)) for number, line in lines if line.strip())
    for number, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{source}:{number} is not a JSON object.")
        yield number, row
