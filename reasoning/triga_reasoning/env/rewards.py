"""A completion's reward: a weighted sum of the grader's verdict and of users' functions."""

import asyncio
import inspect
import multiprocessing
import os
import reprlib
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache
from typing import Any

from triga.config import user_functions
from triga_envs import machine, output
from triga_envs.errors import Fault, RunError, UserError, exited
from triga_reasoning.config.reward import GRADER, RewardConfig
from triga_reasoning.data import Problem

_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


class Rewards:
    """Computes a completion's reward.

    If that has several parts, `names` are the metrics under which they are logged.
    """

    def __init__(self, config: RewardConfig) -> None:
        self._parts, self._weights = config.parts, config.weights or [1.0] * len(config.parts)
        self._functions = {part: _Function(part) for part in self._parts if part != GRADER}
        short = [part.rpartition(":")[2] for part in self._parts]
        names = (f"reward/{name}_{at}" if short.count(name) > 1 else f"reward/{name}" for at, name in enumerate(short))
        self.names = list(names) if len(short) > 1 else []
        # Each has a main thread, which the signals behind many graders' time limits need. They start when first used.
        spawn, processes = multiprocessing.get_context("spawn"), config.processes
        self._pool = ProcessPoolExecutor(processes, spawn, _prepare_process) if processes else None

    async def __call__(self, problem: Problem, completion: str, correct: bool) -> dict[str, Any]:
        """Return the `reward`, each part under `names`, and as `details` whatever else the functions returned."""
        results = await asyncio.gather(*(self._part(part, problem, completion, correct) for part in self._parts))
        scores = [score for score, _ in results]
        details = {key: value for _, more in results for key, value in more.items()}
        total = sum(weight * score for weight, score in zip(self._weights, scores, strict=True))
        return {
            "reward": total,
            **dict(zip(self.names, scores, strict=False)),
            **({"details": details} if details else {}),
        }

    def close(self) -> None:
        """Kill the reward processes. A shutdown alone would wait for a function that has hung."""
        if self._pool:
            processes = list(self._pool._processes.values())
            self._pool.shutdown(wait=False, cancel_futures=True)
            for process in processes:
                process.kill()

    async def _part(self, part: str, problem: Problem, completion: str, correct: bool) -> tuple[float, dict[str, Any]]:
        if part == GRADER:
            return float(correct), {}
        values = (problem.data_source, completion, problem.ground_truth, problem.extra_info)
        if not self._pool or self._functions[part].is_async:
            return await self._functions[part].call_in_loop(problem.name, values)
        try:
            return await asyncio.wrap_future(self._pool.submit(_call_in_pool, part, problem.name, values))
        except BrokenProcessPool:
            raise Fault(f"a process that runs {part} died, on or near {problem.name}.") from None


class _Function:
    """Called with those of verl's keywords that it takes. It returns a number, or a dict with a `score`.

    A score that is not finite is passed on, for the collector to leave its episode out.
    """

    def __init__(self, setting: str) -> None:
        self._setting, self._function = setting, user_functions.load("reward.function", setting)
        self.is_async, signature = inspect.iscoroutinefunction(self._function), inspect.signature(self._function)
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self._keywords = [keyword for keyword in _KEYWORDS if takes_all or keyword in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self._keywords))
        except TypeError as error:
            raise UserError(
                f"reward.function: {setting} is called with {', '.join(_KEYWORDS)}, but is {error}."
            ) from None

    def call(self, row: str, values: tuple[Any, ...]) -> tuple[float, dict[str, Any]]:
        """Call it with no event loop running, so that it may start its own."""
        with self._naming_failures(row):
            result = self._function(**self._arguments(values))
        if inspect.isawaitable(result):
            raise UserError(f"{self._setting} returned something to await. Declare it with `async def`.")
        return self._score_and_details(row, result)

    async def call_in_loop(self, row: str, values: tuple[Any, ...]) -> tuple[float, dict[str, Any]]:
        with self._naming_failures(row):
            result = self._function(**self._arguments(values))
            if inspect.isawaitable(result):
                result = await result
        return self._score_and_details(row, result)

    def _arguments(self, values: tuple[Any, ...]) -> dict[str, Any]:
        return {key: value for key, value in zip(_KEYWORDS, values, strict=True) if key in self._keywords}

    @contextmanager
    def _naming_failures(self, row: str) -> Iterator[None]:
        try:
            yield
        except SystemExit as request:
            raise RunError(exited(f"{self._setting}, on {row},", request)) from None
        except Exception as error:
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
            raise RunError(f"{self._setting} failed on {row}:\n{''.join(report.format()).rstrip()}") from None

    def _score_and_details(self, row: str, result: Any) -> tuple[float, dict[str, Any]]:
        details = dict(result) if isinstance(result, dict) else {"score": result}
        try:
            score = details.pop("score", None).__float__()
        except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError):
            returned = " ".join(reprlib.repr(result).split())
            raise UserError(f"{self._setting} returned {returned} for {row}, not one number or a score.") from None
        plain = (bool, int, float, str, type(None))
        return score, {str(key): value if type(value) in plain else str(value) for key, value in details.items()}


_loaded = cache(_Function)


def _prepare_process() -> None:
    machine.die_with_parent()
    os.setsid()  # Ctrl-C is for the run, which saves first
    machine.ignore_stop_signals()
    output.never_fail("stdout", "stderr")


def _call_in_pool(setting: str, row: str, values: tuple[Any, ...]) -> tuple[float, dict[str, Any]]:
    return _loaded(setting).call(row, values)
