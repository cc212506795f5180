"""Taking a folder to write in. Every command that writes one holds the same lock, and replaces nothing of another's."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from triga.results import files
from triga_envs import RunError, UserError


def lock(descriptor: int) -> bool:
    """Lock an open file or folder until it is closed. Return False if another process holds it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a network file system without locks
    return True


@contextmanager
def claim(folder: Path, name: str) -> Iterator[None]:
    """Hold a folder against other processes. Folders made for it are removed again if nothing is written.

    `name` is how the user gave it, as in `run.dir=runs/a`.
    """
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"{name} cannot be used as a folder: {error.strerror}.") from None
    try:
        if not lock(descriptor):
            made = []
            raise UserError(f"another process is writing in {name}. Choose another folder.")
        yield
    finally:
        with suppress(OSError):
            for each in made:
                each.rmdir()
        os.close(descriptor)


@contextmanager
def new_folder(destination: Path, *, irreplaceable: bool = False) -> Iterator[Path]:
    """Give a folder to fill. It gets its name only once it is whole, and never replaces anything.

    Work that is cut short is deleted, unless it is `irreplaceable`. That is set aside, in a folder beside it.
    """
    final = destination.expanduser().resolve()
    partial = final.parent / f".{final.name}.triga_partial"
    _check_vacant(final, destination)
    with claim(partial, f"--to {destination}"):
        _check_vacant(final, destination)
        if any(partial.iterdir()):  # Its writer was killed, since it holds the lock no more.
            _clear(partial, final, irreplaceable)
        try:
            with files.writing(destination):
                yield partial
                partial.replace(final)
        except BaseException as error:
            if (kept := _clear(partial, final, irreplaceable)) and isinstance(error, RunError):
                error.args = (f"{error}\nWhat was written so far is in {kept}.",)
            raise


def _check_vacant(final: Path, given: Path) -> None:
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise UserError(f"--to {given} is there already. Name a new folder, or an empty one.")


def _clear(partial: Path, final: Path, irreplaceable: bool) -> Path | None:
    """Empty a partial folder, which keeps its lock. Return where its contents went, if they are kept."""
    entries = list(partial.iterdir())
    if irreplaceable and entries:
        kept = final.with_name(f"{final.name}.unfinished_{secrets.token_hex(3)}")
        with files.writing(partial):
            kept.mkdir()
            for entry in entries:
                entry.rename(kept / entry.name)
        return kept
    for entry in entries:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    return None
