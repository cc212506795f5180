"""Calling a user's reward function, in whichever of verl's and TRL's forms it is written."""

import asyncio
import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from triga.config import user_functions
from triga_envs.errors import UserError
from triga_reasoning.data import Problem
from triga_reasoning.env import user_code


@dataclass(frozen=True)
class Completion:
    """All that a reward function can ask for about one episode."""

    problem: Problem
    prompt: str
    """The first prompt, as the model read it."""
    text: str
    """Everything after that prompt, without special tokens."""
    raw_text: str
    ids: list[int]
    """The tokens that the model wrote."""
    turns: int
    cut_off: bool
    messages: Sequence[Mapping[str, Any]] = ()
    """Everything after the first prompt, with its roles."""
    tool_state: Mapping[str, Any] = field(default_factory=dict)
    answer: str = ""
    """The last reply without its thoughts, where a judge is to read it."""
    group: int = 0
    step: int = 0
    """The number of steps that had trained the weights which wrote it."""

    @property
    def extra_info(self) -> dict[str, Any]:
        """The row's own, with verl's `num_turns`, which counts the prompts and the replies."""
        return {"num_turns": 2 * self.turns, **self.problem.extra_info}

    @property
    def as_in_trl(self) -> str | list[dict[str, Any]]:
        return self.text if isinstance(self.problem.prompt, str) else list(map(dict, self.messages))


class Score(NamedTuple):
    """What one reward function has given one completion."""

    value: float
    details: dict[str, Any]
    """The other keys of a dictionary that the function returned."""
    applies: bool = True
    """It is false where a function of TRL's kind has returned None."""
    error: Exception | None = None
    """Why there is no score, if there is none."""
    retries: int = 0

    @classmethod
    def failed(cls, error: Exception) -> "Score":
        return cls(0.0, {}, error=error)


class UnreadableScore(UserError):
    """The error for a result that is no score. Another call may give a better one."""


Keywords = Mapping[str, Callable[[Completion], Any]]

_VERL: Keywords = {
    "data_source": lambda each: each.problem.data_source,
    "solution_str": lambda each: each.text,
    "ground_truth": lambda each: each.problem.ground_truth,
    "extra_info": lambda each: each.extra_info,
}
_VERL_BATCH: Keywords = {f"{keyword}s": read for keyword, read in _VERL.items()}
_TRL: Keywords = {
    "prompts": lambda each: each.problem.prompt,
    "completions": lambda each: each.as_in_trl,
    "completion_ids": lambda each: each.ids,
}
_ON_REQUEST: Keywords = {
    "prompt": lambda each: each.prompt,
    "raw_solution_str": lambda each: each.raw_text,
    "num_tokens": lambda each: len(each.ids),
    "cut_off": lambda each: each.cut_off,
    "turns": lambda each: each.turns,
    "messages": lambda each: list(map(dict, each.messages)),
    "tool_state": lambda each: each.tool_state,
}
"""These are passed only to a function that names them, and not into its `**kwargs`."""


class RewardFunction:
    """One of the user's reward functions, which is called in the form that its parameters name.

    A score that is not finite is passed on, for the collector to leave its episode out.
    """

    def __init__(self, setting: str, steps: int) -> None:
        self._steps = steps
        self._setting, self._function = setting, user_functions.load("reward.function", setting)
        self.is_async = inspect.iscoroutinefunction(self._function)
        self._signature = inspect.signature(self._function)
        self._names = self._signature.parameters
        self._takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self._names.values())
        self._is_trls = not self._names.keys().isdisjoint(_TRL)
        self.takes_lists = self._is_trls or "solution_strs" in self._names
        """Whether one call scores several completions."""
        self.reads_prompt, self.reads_tool_state = "prompt" in self._names, "tool_state" in self._names
        self._usual = _TRL if self._is_trls else _VERL_BATCH if self.takes_lists else _VERL

    def takes(self, keyword: str) -> bool:
        return self._takes_any or keyword in self._names

    def check(self, kwargs: Mapping[str, Any], problem: Problem) -> None:
        """Raise if a call for this problem would lack an argument."""
        try:
            self._signature.bind(**self._arguments([Completion(problem, "", "", "", [], 1, False)], kwargs))
        except TypeError as error:
            columns = ", the row's columns" if self._is_trls else ""
            raise UserError(
                f"reward.function: {self._setting} is called with {', '.join(self._usual)}{columns} and any "
                f"reward.kwargs, and may ask for {', '.join(_ON_REQUEST)} and step, but is {error}."
            ) from None

    def call(self, completions: Sequence[Completion], kwargs: Mapping[str, Any]) -> list[Score]:
        """Call it with no event loop running, so that it may start its own."""
        with self._naming_failures(completions):
            result = self._function(**self._arguments(completions, kwargs))
        if inspect.isawaitable(result):
            raise UserError(f"{self._setting} returned something to await. Declare it with `async def`.")
        return self._scores(completions, result)

    async def call_in_loop(self, completions: Sequence[Completion], kwargs: Mapping[str, Any]) -> list[Score]:
        with self._naming_failures(completions):
            result = self._function(**self._arguments(completions, kwargs))
            if inspect.isawaitable(result):
                result = await result
        return self._scores(completions, result)

    def _arguments(self, completions: Sequence[Completion], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        lists = {key: list(map(read, completions)) for key, read in _ON_REQUEST.items() if key in self._names}
        step = max(each.step for each in completions)
        progress: dict[str, Any] = {"step": step} if "step" in self._names else {}
        if self._is_trls:
            rows = [_columns(each.problem) for each in completions]
            names = dict.fromkeys(name for row in rows for name in row)
            columns = {name: [row.get(name) for row in rows] for name in names if self.takes(name)}
            lists = columns | lists | {name: columns[name] for name in ("messages",) if name in columns}
            if self.takes("trainer_state"):
                progress["trainer_state"] = SimpleNamespace(global_step=step, max_steps=self._steps)
        lists |= {key: list(map(read, completions)) for key, read in self._usual.items() if self.takes(key)}
        arguments = lists if self.takes_lists else {key: value for key, (value,) in lists.items()}
        return progress | arguments | {key: value for key, value in kwargs.items() if self.takes(key)}

    @contextmanager
    def _naming_failures(self, completions: Sequence[Completion]) -> Iterator[None]:
        rows = completions[0].problem.name + (f" and {len(completions) - 1} more" if completions[1:] else "")
        try:
            yield
        except ModuleNotFoundError as error:
            raise UserError(f"reward.function: {self._setting} {user_functions.lacking(error)}") from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if user_code.is_our_cancellation(error):
                raise
            raise user_code.failure(self._setting, rows, error) from None

    def _scores(self, completions: Sequence[Completion], result: Any) -> list[Score]:
        results = result.tolist() if self.takes_lists and hasattr(result, "tolist") else result
        results = results if self.takes_lists else [result]
        if not isinstance(results, list | tuple) or len(results) != len(completions):
            raise UnreadableScore(
                f"{self._setting} returned {_brief(result)}, and not a list of {len(completions)} scores."
            )
        return [self._score(each.problem.name, own) for each, own in zip(completions, results, strict=True)]

    def _score(self, row: str, result: Any) -> Score:
        if result is None and self._is_trls:  # That is how TRL's say that they do not apply to a row.
            return Score(0.0, {}, applies=False)
        details = dict(result) if isinstance(result, dict) else {"score": result}
        try:
            value = details.pop("score", None).__float__()
        except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError):
            raise UnreadableScore(
                f"{self._setting} returned {_brief(result)} for {row}, not one number or a score."
            ) from None
        return Score(value, {str(key): _plain(detail) for key, detail in details.items()})


def _columns(problem: Problem) -> dict[str, Any]:
    """Return the row's columns that TRL passes on, and for a row in verl's schema, its source and its answer."""
    columns = {name: value for name, value in problem.extra_info.items() if name not in ("prompt", "completion")}
    return {"data_source": problem.data_source, "ground_truth": problem.ground_truth, **columns}


def _plain(value: Any) -> Any:
    """Return a value that JSON can hold. One of NumPy's or torch's numbers stays a number."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return value if type(value) in (bool, int, float, str, type(None)) else str(value)


def _brief(result: Any) -> str:
    return " ".join(reprlib.repr(result).split())
