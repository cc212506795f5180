"""A user's own code, named as a file or a module."""

import importlib
import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from triga_envs.errors import UserError, exited


@cache
def load(key: str, name: str) -> ModuleType:
    """Import `FILE.py`, or a module that is installed or in the current folder."""
    if not name.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        try:
            return importlib.import_module(name)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            missing = getattr(error, "name", None)
            if missing and not f"{name}.".startswith(f"{missing}."):
                raise _lacks(key, name, missing) from None
            if not all(part.isidentifier() for part in name.split(".")) or missing:
                raise UserError(f"{key}: {name} is neither a .py file nor a module of {sys.executable}.") from None
            raise
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{key}: there is no file {name}.")
    try:
        return run_file(path, f"triga_plugin_{path.stem}")
    except ModuleNotFoundError as error:
        raise _lacks(key, name, str(error.name)) from None


def run_file(path: Path, name: str) -> ModuleType:
    """Run a file as the module `name`, with the files beside it importable."""
    sys.path.append(str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except SystemExit as request:
        raise UserError(exited(f"importing {path}", request)) from None
    return module


def _lacks(key: str, name: str, missing: str) -> UserError:
    return UserError(
        f"{key}: {name} imports {missing}, which {sys.executable} lacks. Install it there, or set env.python to a venv "
        "that has it."
    )
