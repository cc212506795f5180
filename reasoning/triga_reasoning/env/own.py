"""`env=text`: conversations with a user's `TextEnv`, of which each episode has its own."""

import asyncio
import copy
import inspect
import json
import logging
import reprlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any

import numpy as np

from triga.config import user_functions
from triga_envs import Packed, RunError, Spec, Step, UserError
from triga_envs.errors import exited
from triga_reasoning.config.text import TextConfig, TextEnvConfig
from triga_reasoning.env import held_out as keeping_apart
from triga_reasoning.env.conversations import Conversation, Conversations, Judgement, partitions_of
from triga_reasoning.env.protocol import Message, Reply, Response, TextEnv

log = logging.getLogger("triga.text")

_EVAL_SEEDS = 100
_MOST_THREADS = 256


def _identity(row: dict[str, Any]) -> str:
    return json.dumps(row, sort_keys=True, default=repr)


class OwnEnv(Conversations[TextEnv]):
    """The environment in which each episode talks with a user's `TextEnv`.

    Methods that are not `async` run in threads, so that an episode which waits holds up no other.
    """

    def __init__(self, settings: TextEnvConfig, config: TextConfig, slots: int, *, evaluation_only: bool) -> None:
        self._id, self._kwargs, self._success_at = settings.id, settings.kwargs, config.reward.success_at
        self._make = user_functions.load("env.id", settings.id)
        try:
            inspect.signature(self._make).bind(**self._kwargs)
        except TypeError as error:
            raise UserError(f"env.id={self._id} cannot be called with env.kwargs: {error}.") from None
        train, held_out = config.data.raw_rows(held_out_only=evaluation_only, allow=config.run.allow)
        evaluated = [*held_out]
        for each in () if evaluation_only else keeping_apart.text_sets(config):
            evaluated += each.data.raw_rows(held_out_only=True, allow=config.run.allow)[1]
        identities = {_identity(row) for _, row in evaluated}
        unshared = [(name, row) for name, row in train if _identity(row) not in identities]
        overlap = keeping_apart.resolve(config, len(train) - len(unshared), len(train))
        train = unshared if overlap.leaves_out else train
        if train and not held_out and config.run.eval_every:
            log.warning("data.eval is unset, so nothing will be evaluated.")
        self._rows = [*train, *held_out] or [(settings.id.rpartition(":")[2], {})]
        has_rows = bool(train or held_out)

        from triga_reasoning.env.prompts import Prompts  # It is slow to import, and mistakes above should show at once.

        super().__init__(Prompts(config, tools=()), config.rollout.turns)
        self.spec = Spec(
            tasks=[name for name, _ in self._rows],
            train=range(len(train) if has_rows else 1),
            eval=range(len(train), len(self._rows)),
            eval_episodes=len(held_out) if has_rows else _EVAL_SEEDS,
            shapes={"prompt": ()},
            longest={"prompt": self._prompts.max_later_tokens},
            max_decisions=self._turns,
            partitions=partitions_of(slots),
            held_out=overlap.is_held_out,
        )
        self._threads = ThreadPoolExecutor(min(slots, _MOST_THREADS), "text_env")
        self._is_one_turn_by_default = self._turns == 1 and not config.is_chosen("rollout.turns")

    async def demonstrate(self, slots: np.ndarray) -> tuple[Packed, Step]:
        raise UserError(f"env.id={self._id} has no expert.")

    async def close(self) -> None:
        unfinished = (each for each in self._conversations.values() if not each.is_over)
        await asyncio.gather(*map(self._close, unfinished), return_exceptions=True)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _begin(self, task: int, seed: int, evaluation: bool) -> Conversation[TextEnv]:
        row_name, columns = self._rows[task]
        seed = int(columns["seed"]) if str(columns.get("seed")).isdecimal() else seed
        name = f"{row_name}, seed {seed}"
        env = await self._call(name, lambda: self._make(**copy.deepcopy(self._kwargs)))
        if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
            raise UserError(f"env.id={self._id} must make an object with reset(task) and step(reply).")
        first = await self._call(name, env.reset, copy.deepcopy(columns) | {"seed": seed})
        return Conversation(name, env, self._prompts.first(name, self._messages("reset", first)))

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
        judgements = []
        for conversation in ended:
            has_earned_enough = self._success_at is not None and conversation.reward >= self._success_at
            success = bool(await self._read(conversation, "success", has_earned_enough))
            info = await self._read(conversation, "info", None)
            entries = info.items() if isinstance(info, Mapping) else ()
            measures = {f"info/{key}": float(value) for key, value in entries if isinstance(value, Real | np.bool_)}
            judgements.append(Judgement(0.0, success, measures, {"replies": conversation.replies}))
        await asyncio.gather(*map(self._close, ended))
        return judgements

    async def _read(self, conversation: Conversation[TextEnv], name: str, default: Any) -> Any:
        """Return an attribute of the environment, or what it gives if it is a method."""
        value = getattr(conversation.state, name, default)
        return await self._call(conversation.name, value) if callable(value) else value

    async def _close(self, conversation: Conversation[TextEnv]) -> None:
        if close := getattr(conversation.state, "close", None):
            await self._call(conversation.name, close)

    async def _call(self, episode: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the user's code. A failure is reported with the episode, and with the user's own frames."""
        try:
            result = await asyncio.wrap_future(self._threads.submit(function, *arguments))
            return await result if inspect.isawaitable(result) else result
        except SystemExit as request:
            raise RunError(exited(f"{self._id}, on {episode},", request)) from None
        except Exception as error:
            report = traceback.TracebackException.from_exception(error)
            ours = (__file__, inspect.getfile(ThreadPoolExecutor))
            report.stack[:] = [frame for frame in report.stack if frame.filename not in ours]
            raise RunError(f"{self._id} failed on {episode}:\n{''.join(report.format()).rstrip()}") from None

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
