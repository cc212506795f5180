"""A user's function, named as FILE.py:NAME."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from triga_envs.errors import UserError, pip_install, suggest
from triga_envs.plugins import run_file


def locate(key: str, setting: str) -> tuple[Path, str]:
    file, _, name = setting.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"{key}={setting} must have the form FILE.py:NAME.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"{key}={setting}: there is no file {file}.")
    return path, name


def validate(key: str, setting: str) -> Iterator[str]:
    try:
        locate(key, setting)
    except UserError as error:
        yield str(error)


def lacking(error: ModuleNotFoundError) -> str:
    """Say what to do about a module that a user's file imports."""
    package = str(error.name).partition(".")[0]
    command = pip_install(sys.executable, package)
    advice = f"imports {error.name}, which {sys.executable} lacks. Install it, as with {command}"
    if package == "verl":
        return f"{advice}, or copy what it needs beside it. Without a reward.function, Triga's own grader marks maths."
    return f"{advice}."


def load(key: str, setting: str) -> Callable[..., Any]:
    path, name = locate(key, setting)
    try:
        module = run_file(path, f"triga_function_{path.stem}")
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    except ModuleNotFoundError as error:
        raise UserError(f"{key}: {path} {lacking(error)}") from None
    except Exception as error:
        raise UserError(f"{key}: importing {path} raised {type(error).__name__}: {error}") from None
    functions = {known: value for known, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise UserError(f"{key}: {path} has no function {name}. {suggest(name, functions)}")
    return functions[name]
