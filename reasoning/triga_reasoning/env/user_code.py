"""Running a user's code so that it holds nothing up, and reporting its failures."""

import asyncio
import inspect
import logging
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from triga_envs.errors import RunError, exited

log = logging.getLogger("triga.text")

_OURS = str(Path(__file__).parents[1])
_FEWEST_TO_GIVE_UP = 2


def _in_thread(function: Callable[[], Any]) -> asyncio.Future[Any]:
    """Call a function in a thread of its own. If it hangs, it takes no place in a pool, and no exit waits for it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # A future cannot hold that one.
            future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


async def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function that may be `async`, or else may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **keywords)
    result = await _in_thread(lambda: function(*arguments, **keywords))
    return await result if inspect.isawaitable(result) else result


def is_our_cancellation(error: BaseException) -> bool:
    """Whether the error says that the run is cancelling this task. The user's code may raise the same class."""
    with suppress(RuntimeError):  # A reward's own process has no event loop.
        task = asyncio.current_task()
        return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())
    return False


class Overdue(BaseException):
    """What interrupts code that has run out of time. An `except Exception` in that code cannot turn it into a score."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Interrupt the main thread once the time is up. SIGALRM is left to the many graders that use it themselves."""

    def interrupt(*_: object) -> None:
        raise Overdue

    signal.signal(signal.SIGVTALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    timer.start()
    try:
        yield
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        timer.cancel()


def failure(setting: str, episode: str, error: BaseException) -> RunError:
    """Return the error that reports what a user's code has raised, with only the user's own frames."""
    if isinstance(error, SystemExit):
        return RunError(exited(f"{setting}, on {episode},", error))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OURS)]
    return RunError(f"{setting} failed on {episode}:\n{''.join(report.format()).rstrip()}")


class FailureLog:
    """The failures of one function that may fail now and then. One that has never worked is taken to be broken."""

    def __init__(self) -> None:
        self._first: Exception | None = None
        self._episodes = self._under_way = 0
        self._has_worked = self._has_warned = False

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Hold off the verdict, since failures often come back sooner than results do."""
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1

    def note(self, error: Exception | None) -> None:
        if error is None:
            self._has_worked = True
        else:
            self._first, self._episodes = self._first or error, self._episodes + 1

    def check(self) -> None:
        """Raise the first failure if there has been nothing else, and otherwise show it once."""
        if not self._first:
            return
        if not (self._has_worked or self._under_way) and self._episodes >= _FEWEST_TO_GIVE_UP:
            raise self._first
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"{self._first}\nThe group of such an episode is left out, and counted in failed_groups.")
