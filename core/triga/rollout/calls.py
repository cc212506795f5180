"""Calls that clients make to the policy, for the environments whose episodes they run."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from triga_envs import UserError

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class ClientCall(Generic[Answer]):
    """The base of a request that waits for a decision. Only its first answer or refusal counts."""

    reply: asyncio.Future[Answer] = field(default_factory=asyncio.Future, kw_only=True)

    def answer(self, answer: Answer) -> None:
        if not self.reply.done():
            self.reply.set_result(answer)

    def refuse(self, reason: str) -> None:
        if not self.reply.done():
            self.reply.set_exception(UserError(reason))


class Unanswered:
    """The calls that a server's clients are waiting on, so that none is left waiting when it stops."""

    def __init__(self) -> None:
        self._calls: dict[int, ClientCall[Any]] = {}

    async def wait_for(self, call: ClientCall[Answer]) -> Answer:
        self._calls[id(call)] = call
        try:
            return await call.reply
        finally:
            del self._calls[id(call)]

    def refuse_all(self, reason: str) -> None:
        for call in self._calls.values():
            call.refuse(reason)
