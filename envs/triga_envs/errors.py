"""The endings that are reported as a message, without a traceback."""

import difflib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from triga_envs import machine


class UserError(Exception):
    """A mistake in what was asked for. The command exits with status 2."""


class MissingAssets(UserError):
    """The error for a simulator that is installed, but whose files have not been downloaded."""


class RunError(Exception):
    """A run that cannot honestly go on. The command exits with status 1."""


class Fault(RunError):
    """The error for a worker that died or hung.

    The run goes on from its last checkpoint, until `run.max_restarts` are spent.
    """


class OutOfMemory(Fault):
    """The fault of a trainer that ran out of memory.

    The restart halves its micro-batches, unless some size is known to fit.
    """

    def __init__(self, message: str, fitting_tokens: int | None = None) -> None:
        super().__init__(message)
        self.fitting_tokens = fitting_tokens


class EngineOutOfMemory(Fault):
    """The fault of an engine that ran out of memory. The restart halves its batches."""


class Signalled(KeyboardInterrupt):
    """The ending for a signal that came while nothing was unsaved, which ends the command at once."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


class Stopped(Exception):
    """The ending of a run that a signal stopped in good order.

    The command exits with the shell's status for that signal.
    """

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.status = 128 + signal


def pip_install(python: str, packages: str) -> str:
    """Return a command that works here. uv's venvs have no pip."""
    uv = machine.uv()
    return f"`{uv} pip install --python {python} {packages}`" if uv else f"`{python} -m pip install {packages}`"


def not_installed(what: str, package: str) -> UserError:
    """Return the error for a simulator that this interpreter lacks."""
    fix = pip_install(sys.executable, package)
    if importlib.util.find_spec("triga"):  # Triga's own venv, and not the one of `env.python`
        fix = f"`bash requirements/install.sh embodied`, or {fix}"
    return UserError(f"{what} is not installed. Run {fix}.")


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name nearest to a mistyped one, or else lists some."""
    names = {option.lower(): option for option in sorted(known)}
    if not names:
        return ""
    transposed = [option for option in names if sorted(option) == sorted(name.lower())]
    if nearest := transposed or difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.55):
        return f"Did you mean {names[nearest[0]]}?"
    return f"Choose from: {', '.join(list(names.values())[:16])}{', ...' if len(names) > 16 else '.'}"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 node" or "2 nodes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def refuse_unless_allowed(allowance: str, allowed: Sequence[str], reason: str) -> None:
    """Raise a `UserError` with this reason, unless `run.allow`, which is `allowed`, says that it is meant."""
    if allowance not in allowed:
        raise UserError(f"{reason} If that is meant, add 'run.allow=[{','.join([*allowed, allowance])}]'.")


def refuse_lfs_pointer(file: Path) -> None:
    """Raise if a clone without Git LFS has left a pointer in place of this file."""
    with file.open("rb") as opened:
        if opened.read(32).startswith(b"version https://git-lfs"):
            raise UserError(
                f"{file} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in {file.parent}."
            )


def exited(who: str, request: SystemExit) -> str:
    """Say that a user's code called `sys.exit`, which must not pass for the command's own ending."""
    place = traceback.extract_tb(request.__traceback__)[-1]
    return f"{who} called sys.exit({request.code!r}), in {place.filename} at line {place.lineno}."


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed. It knows torch's errors without importing torch."""
    is_gpus = isinstance(error, RuntimeError) and re.search(r"(?i)(CUDA.*out of memory|_ALLOC_FAILED)", str(error))
    is_torchs = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError) or is_torchs or bool(is_gpus)


def first_line(error: BaseException) -> str:
    """Return what another library's error says, to go inside a sentence."""
    return str(error).strip().partition("\n")[0].removesuffix(".")
