"""An object that lives in some process, and is reached by sending it functions."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Worker(Protocol[T_co]):
    async def call(self, function: Callable[[T_co], Any]) -> Any:
        """Apply a function to the worker's object, where that lives, and await it there if it is a coroutine."""
        ...


@dataclass(frozen=True)
class Local(Generic[T]):
    """A worker in this process. With a `thread`, blocking calls leave the event loop free."""

    target: T
    thread: Executor | None = None

    async def call(self, function: Callable[[T], Any]) -> Any:
        if self.thread:
            return await asyncio.wrap_future(self.thread.submit(function, self.target))
        result = function(self.target)
        return await result if inspect.isawaitable(result) else result
