"""Running a user's harness, and reading what it returns."""

import asyncio
import copy
import inspect
import reprlib
import threading
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from triga import RunError, UserError
from triga.config import user_functions
from triga_reasoning.agent.endpoints import Endpoint
from triga_reasoning.config.text import AgentConfig
from triga_reasoning.env import user_code


class Outcome(NamedTuple):
    """What has come of one run of a harness."""

    reward: float | None = None
    success: bool | None = None
    info: Mapping[str, Any] | None = None
    error: RunError | None = None
    raised: str = ""
    """What the harness has raised, with what it gave as the causes of that."""


class Harness:
    """The function of `env.id`. A plain one runs in a thread, and all `async` ones share an event loop.

    That loop is not the worker's own, which must go on answering their calls whatever they do.
    """

    def __init__(self, settings: AgentConfig, *, needs_reward: bool) -> None:
        self._id, self._kwargs, self._needs_reward = settings.id, settings.kwargs, needs_reward
        self._function = user_functions.load("env.id", settings.id)
        try:
            inspect.signature(self._function).bind(None, None, **self._kwargs)
        except TypeError as error:
            raise UserError(
                f"env.id={self._id} cannot be called with (task, endpoint) and env.kwargs: {error}."
            ) from None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="harness", daemon=True).start()

    async def run(self, episode: str, task: dict[str, Any], endpoint: Endpoint) -> Outcome:
        running = asyncio.run_coroutine_threadsafe(self._attempt(episode, task, endpoint), self._loop)
        return await asyncio.wrap_future(running)

    def close(self) -> None:
        """The loop goes on for a moment, so that cancelled harnesses can clean up."""
        self._loop.call_soon_threadsafe(self._loop.call_later, 1, self._loop.stop)

    async def _attempt(self, episode: str, task: dict[str, Any], endpoint: Endpoint) -> Outcome:
        try:
            result = await user_code.call(self._function, task, endpoint, **copy.deepcopy(self._kwargs))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return Outcome(error=user_code.failure(self._id, episode, error), raised=_with_causes(error))
        info = dict(result) if isinstance(result, Mapping) else {"reward": result}
        reward, success = info.pop("reward", None), info.pop("success", None)
        if reward is None and not self._needs_reward:
            return Outcome(None, success, info)
        if not isinstance(reward, Real | np.bool_):
            expected = "and not a number, or a dict with a `reward`"
            return Outcome(error=RunError(f"{self._id} returned {reprlib.repr(result)} on {episode}, {expected}."))
        return Outcome(float(reward), success, info)


def _with_causes(error: BaseException) -> str:
    return f"{error!r} {_with_causes(error.__cause__) if error.__cause__ else ''}"
