"""A user's reward function."""

import inspect
import math
import traceback
from pathlib import Path
from typing import Any

from triga_envs.errors import RunError, UserError, suggest
from triga_envs.plugins import run_file
from triga_reasoning.data import Problem

_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


def locate(setting: str) -> tuple[Path, str]:
    """The file and the name in FILE.py:NAME."""
    file, _, name = setting.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"reward.function={setting} must have the form FILE.py:NAME.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"reward.function={setting}: there is no file {file}.")
    return path, name


class RewardFunction:
    """Called with those of verl's keywords that it takes. It returns a number, or a dict with a `score`."""

    def __init__(self, setting: str) -> None:
        self._setting = setting
        path, name = locate(setting)
        try:
            module = run_file(path, f"triga_reward_{path.stem}")
        except Exception as error:
            raise UserError(f"reward.function: importing {path} raised {type(error).__name__}: {error}") from None
        functions = {key: value for key, value in vars(module).items() if callable(value)}
        if name not in functions:
            raise UserError(f"reward.function: {path} has no function {name}. {suggest(name, functions)}")
        self._function = functions[name]
        signature = inspect.signature(self._function)
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self._keywords = [keyword for keyword in _KEYWORDS if takes_all or keyword in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self._keywords))
        except TypeError as error:
            raise UserError(f"reward.function: {name} is called with {', '.join(_KEYWORDS)}, but is {error}.") from None

    async def __call__(self, problem: Problem, completion: str) -> float:
        values = (problem.data_source, completion, problem.ground_truth, problem.extra_info)
        arguments = {key: value for key, value in zip(_KEYWORDS, values, strict=True) if key in self._keywords}
        try:
            result: Any = self._function(**arguments)
            if inspect.isawaitable(result):
                result = await result
        except Exception as error:
            frames = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
            raise RunError(f"{self._setting} failed on {problem.name}:\n{''.join(frames).rstrip()}") from None
        score: Any = result.get("score") if isinstance(result, dict) else result
        if not hasattr(score, "__float__") or not math.isfinite(score):
            raise UserError(f"{self._setting} returned {result!r} for {problem.name}, not a finite number or score.")
        return float(score)
