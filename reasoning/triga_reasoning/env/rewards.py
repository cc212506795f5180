"""A completion's reward: a weighted sum of the grader, users' functions and a model, less any length penalty."""

import asyncio
import itertools
import logging
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import Any, NamedTuple

from triga.rollout.link import RunLink
from triga_envs import machine, output
from triga_envs.errors import Fault, RunError, UserError
from triga_reasoning.config.reward import GRADER, MODEL, RewardConfig
from triga_reasoning.config.text import TextConfig
from triga_reasoning.data import Problem
from triga_reasoning.env.reward_functions import Completion, RewardFunction, Score, UnreadableScore
from triga_reasoning.env.user_code import FailureLog, Overdue, time_limit

log = logging.getLogger("triga.text")

_CLOSE_TIMEOUT_S = 5.0
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 60.0


class Reward(NamedTuple):
    """A completion's whole reward, with its success and the parts that are logged."""

    total: float
    success: bool
    measures: dict[str, float]
    """By the names of their metrics: each of several parts, each number among the details, and any length penalty."""
    details: dict[str, Any]
    """Whatever the functions returned beside their scores."""
    failed: bool
    """Whether it could not be scored. Its other fields then mean nothing."""


class Rewards:
    """The weighted sum of the grader, the user's reward functions and any reward model, less any length penalty."""

    def __init__(self, whole: TextConfig) -> None:
        config = self._config = whole.reward
        self._most_tokens, self._steps = whole.max_completion_tokens, whole.run.steps
        self._parts = whole.reward_parts
        self._weights = config.weights or [1.0] * len(self._parts)
        own = [part for part in self._parts if part not in (GRADER, MODEL)]
        self._functions = {part: RewardFunction(part, self._steps) for part in own}
        self._failures = {part: FailureLog() for part in self._parts}
        self._places = asyncio.Semaphore(config.concurrency)
        self._warn_once = cache(log.warning)
        self.link = RunLink()
        if config.model:
            from triga_reasoning.env.reward_model import RewardModel  # transformers is slow to import.

            self._model = RewardModel(whole, self.link)
        self.reads_prompts = any(function.reads_prompt for function in self._functions.values())
        self.reads_tool_state = any(function.reads_tool_state for function in self._functions.values())
        for key in config.kwargs:
            if not any(function.takes(key) for function in self._functions.values()):
                raise UserError(f"reward.kwargs.{key} is taken by no reward function.")
        short = [part.rpartition(":")[2] for part in self._parts]
        names = (f"reward/{name}_{at}" if short.count(name) > 1 else f"reward/{name}" for at, name in enumerate(short))
        self._names = list(names) if len(short) > 1 else []
        # Each has a main thread, which the signals behind many graders' time limits need. They start when first used.
        spawn, processes = multiprocessing.get_context("spawn"), config.processes
        self._pool = ProcessPoolExecutor(processes, spawn, _prepare_process) if processes and own else None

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
        for part, scores in zip(self._parts, by_part, strict=True):
            for score in scores:
                self._failures[part].note(score.error)
            self._failures[part].check()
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
        if self._functions:
            measures["reward_retries"] = float(sum(score.retries for score in scores))
        own = [score for part, score in zip(self._parts, scores, strict=True) if part in self._functions]
        if config.success_at is None:
            success = correct
        elif "acc" in numbers:
            success = numbers["acc"] >= 1
        else:  # A model's scores have no scale that says what success is.
            success = correct if GRADER in self._parts or not own else own[0].value >= config.success_at
        is_unscored = bool(scores) and not any(score.applies for score in scores)
        if is_unscored:
            self._warn_once("every reward function returned None for an episode, so its group is left out.")
        return Reward(total, success, measures, details, is_unscored or any(score.error for score in scores))

    async def _scores(self, part: str, completions: Sequence[Completion], correct: Sequence[bool]) -> list[Score]:
        if part == GRADER:
            return [Score(float(verdict), {}) for verdict in correct]
        with self._failures[part].attempt():
            if part == MODEL:
                return await self._model.scores(completions)
            groups = [list(group) for _, group in itertools.groupby(completions, lambda each: each.group)]
            calls = groups if self._functions[part].takes_lists else [[each] for each in completions]
            by_call = await asyncio.gather(*(self._call_with_retries(part, each) for each in calls))
        return [score for scores in by_call for score in scores]

    async def _call_with_retries(self, part: str, completions: Sequence[Completion]) -> list[Score]:
        retries = 0
        while True:
            try:
                async with self._places:
                    return [score._replace(retries=retries) for score in await self._call(part, completions)]
            except Fault:
                raise
            except (RunError, UnreadableScore) as error:
                if retries == self._config.retries:
                    return [Score.failed(error)._replace(retries=retries)] * len(completions)
            await asyncio.sleep(min(_FIRST_WAIT_S * 2**retries, _LONGEST_WAIT_S))
            retries += 1

    async def _call(self, part: str, completions: Sequence[Completion]) -> list[Score]:
        config, name = self._config, completions[0].problem.name
        try:
            if self._pool and not self._functions[part].is_async:
                running = self._pool.submit(_call_in_pool, part, self._steps, completions, config)
                return await asyncio.wrap_future(running)
            async with asyncio.timeout(config.timeout_s):
                return await self._functions[part].call_in_loop(completions, config.kwargs)
        except (TimeoutError, Overdue):
            raise RunError(f"{part} took over reward.timeout_s={config.timeout_s:g} on {name}.") from None
        except BrokenProcessPool:
            raise Fault(f"a process that runs {part} died, on or near {name}.") from None


_loaded = cache(RewardFunction)


def _prepare_process() -> None:
    machine.die_with_parent()
    os.setsid()  # Ctrl-C is for the run, which saves first
    machine.ignore_stop_signals()
    output.never_fail("stdout", "stderr")


def _call_in_pool(setting: str, steps: int, completions: Sequence[Completion], config: RewardConfig) -> list[Score]:
    function = _loaded(setting, steps)
    with time_limit(config.timeout_s):
        return function.call(completions, config.kwargs)
