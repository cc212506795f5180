"""Writing files so that a kill or a full disk leaves nothing half written, and reading those that carry a format."""

import errno
import json
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from triga_envs import RunError, UserError


class DiskFull(RunError):
    """The error for a disk or a quota that has no room for a file."""


def to_json(value: Any, **options: Any) -> str:
    """Return JSON that any parser reads: a number that is not finite becomes null."""
    return json.dumps(_finite(value), allow_nan=False, **options)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
        version = contents["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or missing: {error}") from None
    if version > newest:
        raise UserError(f"{path} has format {version}, and this Triga reads up to {newest}. Upgrade Triga.")
    return contents


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure to write at `path` as one message."""
    try:
        yield
    except OSError as error:
        message = f"{path} could not be written: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull(f"{message} Free some space, or move the folder to another disk.") from None
        raise RunError(message) from None


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            sync(partial)
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def append_line(path: Path, line: str) -> None:
    """Add the whole line, or none of it."""
    with writing(path):
        length = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(f"{line}\n")
        except OSError:
            os.truncate(path, length)
            raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
