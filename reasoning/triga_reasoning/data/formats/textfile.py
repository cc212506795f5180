"""Reading text, and JSON rows, from files as editors and exports leave them."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triga import UserError

log = logging.getLogger("triga.textfile")

_GAP = re.compile(r"[\s,\ufeff]*")
"""What may lie between two rows. Files that were joined keep their byte-order marks."""


def read_text(source: str) -> str:
    """Return a Unicode file's text, with `\\n` for every line end. `-` is standard input."""
    try:
        raw = sys.stdin.buffer.read() if source == "-" else Path(source).expanduser().read_bytes()
        return re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise UserError(f"{source} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(f"{source}:{line} is not UTF-8 text. Save the file as UTF-8.") from None


def json_rows(source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield a file's objects, one after another or in an array, each with its first line. `-` is standard input."""
    text, decoder = read_text(source), json.JSONDecoder()
    if swallowed := re.search(r"(?<!\\)\\(boxed|frac|text)\{", text):
        line = text.count("\n", 0, swallowed.start()) + 1
        log.warning(
            f"{source}:{line} has \\{swallowed[1]} with one backslash, which JSON reads as a control character."
        )

    line, start, end, in_array = 1, 0, 0, False
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        if text[start] == ("]" if in_array else "["):
            end, in_array = start + 1, not in_array
            continue
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            fault = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise UserError(f"{source}:{line} is not valid JSON: {fault}.") from None
        except (ValueError, RecursionError):
            raise UserError(f"{source}:{line} has a number too long, or brackets too deep, to read.") from None
        if not isinstance(row, dict):
            raise UserError(f"{source}:{line} is not a JSON object.")
        yield line, row
    if in_array:
        raise UserError(f"{source}:{line} is not valid JSON: the file ends before its array does.")
