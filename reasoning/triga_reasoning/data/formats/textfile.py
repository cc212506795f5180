"""Reading text, and JSON rows, from files as editors and exports leave them."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from triga import UserError
from triga_reasoning.data import cells

_GAP = re.compile(r"[\s,\ufeff]*")
"""What may lie between two rows. Files that were joined keep their byte-order marks."""
_PIECE = 2**22
"""The characters that are read at a time."""
_LONGEST_TOKEN = 16
"""A fault this near the end of what has been read may only be a word such as `-Infinity`, or an escape, cut in two."""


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


@contextmanager
def open_text(source: str) -> Iterator[TextIO]:
    """Open what `read_text` reads, for a file that may be too large to hold."""
    if source == "-" or not Path(source).expanduser().is_file():  # A pipe can be read only once.
        yield io.StringIO(read_text(source))
        return
    try:
        with Path(source).expanduser().open("rb") as stream:
            yield io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]))
    except (OSError, UnicodeDecodeError):
        read_text(source)  # It names the cause and the line.
        raise


def json_rows(source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield a file's objects, one after another or in an array, each with its first line. `-` is standard input."""
    with open_text(source) as stream:
        window, in_array, line = _Window(source, stream), False, 1
        while character := window.next_character():
            line = window.line
            if character == ("]" if in_array else "["):
                window.advance(window.start + 1)
                in_array = not in_array
            elif isinstance(row := window.decode(), dict):
                yield line, row
            else:
                raise UserError(f"{source}:{line} is not a JSON object.")
    if in_array:
        raise UserError(f"{source}:{line} is not valid JSON: the file ends before its array does.")


class _Window:
    """The part of a JSON file that is in memory. What has not been decoded yet begins at `start`, in `line`."""

    def __init__(self, source: str, stream: TextIO) -> None:
        self._source, self._stream, self._decoder = source, stream, json.JSONDecoder()
        self._text, self.start, self.line = "", 0, 1
        self._columns_dropped = 0
        """How many characters of the first line in `_text` came before it."""

    def advance(self, start: int) -> None:
        self.line += self._text.count("\n", self.start, start)
        self.start = start

    def next_character(self) -> str:
        """Pass over what lies between two rows, and return the character after it. It is empty at the file's end."""
        while True:
            gap = _GAP.match(self._text, self.start)
            assert gap
            self.advance(gap.end())
            if self.start < len(self._text) or not self._read_more():
                return self._text[self.start : self.start + 1]

    def decode(self) -> Any:
        place = f"{self._source}:{self.line}"
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self.start)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                line = self.line + self._text.count("\n", self.start, error.pos)
                column = error.colno + (self._columns_dropped if error.lineno == 1 else 0)
                if may_go_on and self._read_more():
                    continue
                fault = f"{error.msg.removesuffix(' at')} at line {line}, column {column}"
                raise UserError(f"{place} is not valid JSON: {fault}.") from None
            except (ValueError, RecursionError):
                raise UserError(f"{place} has a number too long, or brackets too deep, to read.") from None
            is_doubtful = cells.may_lack_backslashes(self._text[self.start : end])
            self.advance(end)
            return cells.with_backslashes(value) if is_doubtful else value

    def _read_more(self) -> bool:
        """Drop what has been decoded, and at least double the rest. Return whether the file had more."""
        more = self._stream.read(max(_PIECE, len(self._text) - self.start))
        if not more:
            return False
        line_start = self._text.rfind("\n", 0, self.start) + 1
        self._columns_dropped = self.start - line_start + (0 if line_start else self._columns_dropped)
        self._text, self.start = self._text[self.start :] + more, 0
        return True
