"""Serving an engine's requests as they come: each joins whatever else is waiting, and none waits for a slower one."""

import asyncio
import itertools
from collections import deque
from collections.abc import Awaitable, Callable

import torch
from torch import Tensor

from triga.capabilities import Batcher, Request
from triga.policy import Decisions
from triga.ragged import Columns, concat

Act = Callable[[Columns, Tensor, float], Decisions]


class MergingBatcher:
    """A `Batcher` for a policy that decides in one go. Each `advance` is one call, on the oldest requests."""

    def __init__(self, act: Act, most_decisions: int) -> None:
        self._act, self._most_decisions = act, most_decisions
        self._waiting: deque[Request] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def advance(self, version: int) -> dict[int, Decisions]:
        merged = [self._waiting.popleft()]
        temperature, bounds = merged[0].temperature, [0, len(merged[0].keys)]
        while self._waiting and self._waiting[0].temperature == temperature:
            if bounds[-1] + len(self._waiting[0].keys) > self._most_decisions:
                break
            merged.append(self._waiting.popleft())
            bounds.append(bounds[-1] + len(merged[-1].keys))
        obs = concat(request.obs for request in merged) if merged[1:] else merged[0].obs
        decisions = self._act(obs, torch.cat([request.keys for request in merged]), temperature)
        spans = zip(merged, itertools.pairwise(bounds), strict=True)
        return {request.ticket: decisions.between(*span) for request, span in spans}

    def interrupt(self) -> None:
        """Do nothing, since no decision is ever half made."""


class RequestQueue:
    """The event loop's side of a `Batcher`. `advance` gives it new requests in the engine's thread, and has it work."""

    def __init__(self, batcher: Batcher, advance: Callable[[list[Request]], Awaitable[dict[int, Decisions]]]) -> None:
        self._batcher, self._advance = batcher, advance
        self._tickets = itertools.count()
        self._arrived: list[Request] = []
        self._answers: dict[int, asyncio.Future[Decisions]] = {}
        self._serving: asyncio.Task[None] | None = None

    async def ask(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        self._arrived.append(Request(ticket := next(self._tickets), obs, keys, temperature))
        self._answers[ticket] = asyncio.get_running_loop().create_future()
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        try:
            return await self._answers[ticket]
        finally:
            del self._answers[ticket]

    async def _serve(self) -> None:
        """Work until nobody waits for an answer. An error goes to all who do."""
        try:
            while (self._arrived or len(self._batcher)) and self._answers:
                arrived, self._arrived = self._arrived, []
                for ticket, decisions in (await self._advance(arrived)).items():
                    if (answer := self._answers.get(ticket)) and not answer.done():
                        answer.set_result(decisions)
                await asyncio.sleep(0)  # Those who have their answers may ask again at once.
        except (Exception, SystemExit) as error:
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_exception(error)


class Gate:
    """A gate that holds new work back while it is closed."""

    def __init__(self) -> None:
        self._opened = asyncio.Event()
        self._opened.set()

    @property
    def is_open(self) -> bool:
        return self._opened.is_set()

    def close(self) -> None:
        self._opened.clear()

    def open(self) -> None:
        self._opened.set()

    async def passed(self) -> None:
        """Return while it is open, and not merely after it has been."""
        while not self.is_open:
            await self._opened.wait()
