"""Output that only displays. Its failure must never decide how a run ends."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("triga.output")

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class _Lossy(io.FileIO):
    """Drops what cannot be written, as to a dead pipe, a terminal that has hung up or a log on a full disk."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)  # None comes from a full pipe that does not block
        except OSError:
            return len(data)


def lossy_stream(descriptor: int, encoding: str) -> io.TextIOWrapper:
    """Open a text stream whose writes cannot raise."""
    buffered = io.BufferedWriter(_Lossy(descriptor, "w", closefd=False))
    return io.TextIOWrapper(buffered, encoding, "backslashreplace", line_buffering=True)


def never_fail(*names: str) -> None:
    """Make writing to `stdout` or `stderr` unable to raise, for the rest of this process.

    A stream that the program has replaced is left alone.
    """
    for name in names:
        stream, descriptor = getattr(sys, name), _DESCRIPTORS[name]
        if stream is not getattr(sys, f"__{name}__"):
            continue
        if stream is None:
            _fill(descriptor)
        setattr(sys, name, lossy_stream(descriptor, stream.encoding if stream else "utf-8"))


def _fill(descriptor: int) -> None:
    """Point a closed stream at the null device. Otherwise the next file to be opened would get its output."""
    null = os.open(os.devnull, os.O_WRONLY)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)


class Nonessential:
    """Something that a run can do without, such as its videos. Its first failure gets a warning."""

    def __init__(self, consequence: str) -> None:
        self._consequence, self.failed = consequence, False

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                log.warning(f"{self._consequence}: {str(error).strip() or repr(error)}")
            self.failed = True
