"""A handle to an object that lives in some process, through which its methods are called."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
P = ParamSpec("P")


class Worker(Protocol[T_co]):
    """A handle to an object in this process or another, through which its methods are called."""

    async def call(self, method: Callable[Concatenate[T_co, P], Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Call a method on the worker's object, where that lives, as in `worker.call(Trainer.train_step, batch, step)`.

        The object's own implementation runs, and is awaited if it is a coroutine. In place of a method, a module's
        function gets the object as its first argument.
        """
        ...


@dataclass(frozen=True)
class Local(Generic[T]):
    """A worker in this process. With a `thread`, blocking calls leave the event loop free."""

    target: T
    thread: Executor | None = None

    async def call(self, method: Callable[Concatenate[T, P], Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        belongs_to_class = method.__qualname__ != method.__name__
        bound = getattr(self.target, method.__name__) if belongs_to_class else partial(method, self.target)
        if self.thread:
            result = await asyncio.wrap_future(self.thread.submit(bound, *args, **kwargs))
        else:
            result = bound(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result
