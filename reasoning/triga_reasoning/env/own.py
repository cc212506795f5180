"""`env=text`: conversations with a user's `TextEnv`, of which each episode has its own."""

import asyncio
import copy
import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from triga.config import user_functions
from triga_envs import UserError
from triga_reasoning.config.text import TextConfig, TextEnvConfig
from triga_reasoning.data.problem import Message
from triga_reasoning.env import user_code
from triga_reasoning.env.conversations import Conversations
from triga_reasoning.env.episodes import Conversation, Judgement
from triga_reasoning.env.protocol import Reply, Response, TextEnv
from triga_reasoning.env.rewards import Rewards
from triga_reasoning.env.tasks import Tasks


class OwnEnv(Conversations[TextEnv]):
    """The environment in which each episode talks with a user's `TextEnv`.

    Methods that are not `async` run in threads, so that an episode which waits holds up no other.
    """

    def __init__(self, settings: TextEnvConfig, config: TextConfig, slots: int, *, evaluation_only: bool) -> None:
        self._id, self._kwargs = settings.id, settings.kwargs
        self._make = user_functions.load("env.id", settings.id)
        try:
            inspect.signature(self._make).bind(**self._kwargs)
        except TypeError as error:
            raise UserError(f"env.id={self._id} cannot be called with env.kwargs: {error}.") from None
        self._tasks = Tasks(settings, config, evaluation_only=evaluation_only)
        super().__init__(config, Rewards(config))
        self.spec = replace(self._tasks.spec, **self._limits(slots))
        self._is_one_turn_by_default = self._turns == 1 and not config.is_chosen("rollout.turns")

    async def close(self) -> None:
        await asyncio.gather(*map(self._close, self._unjudged()), return_exceptions=True)
        await super().close()

    async def _begin(self, task: int, seed: int, evaluation: bool) -> Conversation[TextEnv]:
        name, row = self._tasks.draw(task, seed)
        env = await self._call(name, lambda: self._make(**copy.deepcopy(self._kwargs)))
        if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
            raise UserError(f"env.id={self._id} must make an object with reset(task) and step(reply).")
        first = self._messages("reset", await self._call(name, env.reset, copy.deepcopy(row)))
        problem = replace(self._config.data.raw_problem(name, row), prompt=list(map(dict, first)))
        return Conversation(name, problem, env, self._prompts.first(problem))

    async def _respond(self, conversation: Conversation[TextEnv], reply: Reply) -> Response:
        result = await self._call(conversation.name, conversation.state.step, reply)
        match result:
            case (messages, Real() | np.bool_() as reward, bool() | np.bool_() as done):
                pass
            case _:
                raise UserError(f"{self._id}'s step returned {reprlib.repr(result)}, and not (messages, reward, done).")
        if not done and self._is_one_turn_by_default:
            raise UserError(
                f"{self._id} was not done after its first turn. Say how many it may take, in rollout.turns."
            )
        return Response([] if done else self._messages("step", messages), float(reward), bool(done))

    async def _judge(self, ended: Sequence[Conversation[TextEnv]]) -> list[Judgement]:
        reports = [(await self._read(each, "success"), await self._read(each, "info")) for each in ended]
        await asyncio.gather(*map(self._close, ended))
        return await self._judge_by_reports(ended, reports)

    async def _read(self, conversation: Conversation[TextEnv], name: str) -> Any:
        """Return an attribute of the environment, or what it gives if it is a method."""
        value = getattr(conversation.state, name, None)
        return await self._call(conversation.name, value) if callable(value) else value

    async def _close(self, conversation: Conversation[TextEnv]) -> None:
        if close := getattr(conversation.state, "close", None):
            await self._call(conversation.name, close)

    async def _call(self, episode: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await user_code.call(function, *arguments)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if user_code.is_our_cancellation(error):
                raise
            raise user_code.failure(self._id, episode, error) from None

    def _messages(self, method: str, given: Any) -> list[Message]:
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
            raise UserError(
                f"{self._id}'s {method} gave {reprlib.repr(given)} for the model to read. That must be a string, or a "
                "list of messages that each have a `role` and a `content` of text."
            )
        return list(messages)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str) and isinstance(value.get("content"), str)
