"""A completion's reward: a weighted sum of the grader's verdict and of users' functions, less any length penalty."""

import asyncio
import multiprocessing
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import Any, NamedTuple

from triga_envs import machine, output
from triga_envs.errors import Fault, UserError
from triga_reasoning.config.reward import GRADER, RewardConfig
from triga_reasoning.data import Problem
from triga_reasoning.env.reward_functions import Completion, RewardFunction, Score

_CLOSE_TIMEOUT_S = 5.0


class Reward(NamedTuple):
    """A completion's whole reward, with its success and the parts that are logged."""

    total: float
    success: bool
    measures: dict[str, float]
    """By the names of their metrics: each of several parts, each number among the details, and any length penalty."""
    details: dict[str, Any]
    """Whatever the functions returned beside their scores."""


class Rewards:
    """The weighted sum of the grader and the user's reward functions, less any length penalty.

    `most_tokens` is the most that the model can write in an episode, where the length penalty is greatest.
    """

    def __init__(self, config: RewardConfig, most_tokens: int) -> None:
        self._config, self._most_tokens = config, most_tokens
        self._parts, self._weights = config.parts, config.weights or [1.0] * len(config.parts)
        self._functions = {part: RewardFunction(part) for part in self._parts if part != GRADER}
        self.reads_prompts = any(function.reads_prompt for function in self._functions.values())
        for key in config.kwargs:
            if not any(function.takes(key) for function in self._functions.values()):
                raise UserError(f"reward.kwargs.{key} is taken by no reward function.")
        short = [part.rpartition(":")[2] for part in self._parts]
        names = (f"reward/{name}_{at}" if short.count(name) > 1 else f"reward/{name}" for at, name in enumerate(short))
        self._names = list(names) if len(short) > 1 else []
        # Each has a main thread, which the signals behind many graders' time limits need. They start when first used.
        spawn, processes = multiprocessing.get_context("spawn"), config.processes
        self._pool = ProcessPoolExecutor(processes, spawn, _prepare_process) if processes else None

    @property
    def takes_lists(self) -> bool:
        return any(function.takes_lists for function in self._functions.values())

    def check(self, problem: Problem) -> None:
        """Raise if any function needs an argument that it would not get for this problem."""
        for function in self._functions.values():
            function.check(self._config.kwargs, problem)

    async def __call__(self, completions: Sequence[Completion], correct: Sequence[bool]) -> list[Reward]:
        """Reward episodes that have ended. `correct` has the grader's verdicts."""
        if not completions:
            return []
        by_part = await asyncio.gather(*(self._scores(part, completions, correct) for part in self._parts))
        return [
            self._combine(scores, each, verdict)
            for each, verdict, *scores in zip(completions, correct, *by_part, strict=True)
        ]

    def close(self) -> None:
        """Kill the reward processes. A shutdown alone would wait for a function that has hung."""
        if not self._pool:
            return
        processes, manager = list(self._pool._processes.values()), self._pool._executor_manager_thread
        self._pool.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.kill()
        if manager:  # Python 3.11 prints a traceback if it exits while this thread is closing the pool's pipes.
            manager.join(_CLOSE_TIMEOUT_S)  # type: ignore[attr-defined]

    def _combine(self, scores: Sequence[Score], completion: Completion, correct: bool) -> Reward:
        config = self._config
        total = sum(weight * score.value for weight, score in zip(self._weights, scores, strict=True))
        details = {key: value for score in scores for key, value in score.details.items()}
        numbers = {key: float(value) for key, value in details.items() if isinstance(value, int | float)}
        measures = {f"reward/{key}": value for key, value in numbers.items()}
        measures |= {name: score.value for name, score in zip(self._names, scores, strict=False)}
        if config.overlong_tokens:
            excess = max(0, len(completion.ids) - (self._most_tokens - config.overlong_tokens))
            measures["reward/overlong"] = -config.overlong_penalty * excess / config.overlong_tokens
            total += measures["reward/overlong"]
        if config.success_at is None:
            success = correct
        elif "acc" in numbers:
            success = numbers["acc"] >= 1
        else:
            success = correct if GRADER in self._parts else scores[0].value >= config.success_at
        return Reward(total, success, measures, details)

    async def _scores(self, part: str, completions: Sequence[Completion], correct: Sequence[bool]) -> list[Score]:
        if part == GRADER:
            return [Score(float(verdict), {}) for verdict in correct]
        calls = [completions] if self._functions[part].takes_lists else [[each] for each in completions]
        return [
            score for scores in await asyncio.gather(*(self._call(part, each) for each in calls)) for score in scores
        ]

    async def _call(self, part: str, completions: Sequence[Completion]) -> list[Score]:
        if not self._pool or self._functions[part].is_async:
            return await self._functions[part].call_in_loop(completions, self._config.kwargs)
        try:
            return await asyncio.wrap_future(self._pool.submit(_call_in_pool, part, completions, self._config.kwargs))
        except BrokenProcessPool:
            raise Fault(f"a process that runs {part} died, on or near {completions[0].problem.name}.") from None


_loaded = cache(RewardFunction)


def _prepare_process() -> None:
    machine.die_with_parent()
    os.setsid()  # Ctrl-C is for the run, which saves first
    machine.ignore_stop_signals()
    output.never_fail("stdout", "stderr")


def _call_in_pool(setting: str, completions: Sequence[Completion], kwargs: Mapping[str, Any]) -> list[Score]:
    return _loaded(setting).call(completions, kwargs)
