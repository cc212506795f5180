"""Getting control back from a step, when a signal asks the run to stop or when code in this process hangs.

The event loop cannot do that while a reward function or an update blocks it, so a thread watches the loop.
"""

import asyncio
import contextvars
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType, TracebackType
from typing import Any, Self, TypeVar

from triga.config import RunConfig
from triga_envs.errors import Fault, Signalled, Stopped
from triga_envs.machine import STOP_SIGNALS

T = TypeVar("T")

_TICK_S = 0.05
_NUDGE = signal.SIGVTALRM
"""Makes the main thread run a handler. SIGALRM belongs to users' graders."""
_STARVED_CPU_S = 1.0
"""A regular expression or a huge power keeps the GIL, except while a handler runs. So a timer sends the nudge once the
process has computed for this long with no turn for the watchdog."""
_UNHANDLED_S = 1.0
"""After this long, the watchdog acts on a signal for which the main thread has run no handler."""
_protected = contextvars.ContextVar("protected", default=False)


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle every signal that asks a program to end. Under `nohup`, SIGHUP stays ignored."""
    with ExitStack() as stack:
        for number in STOP_SIGNALS if _in_main_thread() else ():
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


def stop_at_once(number: int, frame: FrameType | None) -> None:
    raise Signalled(number)


def protected_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that the watchdog never interrupts, such as one that saves."""
    context = contextvars.copy_context()
    context.run(_protected.set, True)
    return asyncio.create_task(work, context=context)


class Watchdog:
    """A watchdog that cancels the task that enters it when the loop is blocked for `run.timeout_s`, or when a stop is
    overdue.

    The cancellation leaves it as a `Fault` or as `Stopped`. Whatever blocks the loop is interrupted. If that cannot be
    done, as inside a C library, the watchdog calls `rescue` from its own thread, and ends the process.
    """

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self.signal: int | None = None
        """The first signal that asked the run to stop."""
        self.grace_s = 0.0
        """How long after a signal the work in hand may go on."""
        self.busy_until = 0.0
        """The `time.monotonic` time until which a running training step may go on, even past `run.stop_grace_s`."""
        self.rescue: Callable[[], str] = lambda: ""
        """Saves what can be saved, and returns a sentence about it."""
        self._signalled_at, self._impatient = math.inf, False
        self._deferring, self._handled = False, False
        self._delivered: tuple[int, float] | None = None
        """The first stop signal that reached the process, and when."""
        self._reason: Fault | Stopped | None = None
        self._beats, self._winding_up = 0, False
        self._nudged: tuple[int, Any] | None = None
        self._closed = threading.Event()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._thread_id, self._can_interrupt = threading.get_ident(), _in_main_thread()
        if self._can_interrupt:
            self._listen()
        self._beat()
        thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(self._closed.set)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.wind_up()
        self.close()
        if isinstance(error, asyncio.CancelledError | Fault) and self._reason:  # The monitor may see the same hang.
            raise self._reason from None

    def close(self) -> None:
        """Stop the thread and the timer, and give back the signal handlers.

        A `KeyboardInterrupt` in another task can end the loop before the watched task leaves the watchdog. So whoever
        runs the loop calls this too.
        """
        self._stack.close()

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Record a stop signal without raising, so that the step in hand can finish within `run.stop_grace_s`.

        A second Ctrl-C ends that wait, and a third ends the process.
        """
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def wind_up(self) -> None:
        """Stop cancelling the watched task.

        The watched task calls this once it is ending, so that it is not cancelled in its clean-up.
        """
        self._winding_up = True
        _protected.set(True)

    def stopped(self) -> Stopped:
        assert self.signal
        return Stopped(f"Stopped by {signal.Signals(self.signal).name}.", self.signal)

    def _listen(self) -> None:
        """Install the signal handlers, and the socket through which the watchdog hears of signals.

        Python runs handlers on the main thread only, but writes each signal's number to a socket from any.
        """
        stack = self._stack
        stack.enter_context(handling_signals(self._handle))
        stack.callback(signal.signal, _NUDGE, signal.signal(_NUDGE, self._interrupt))
        stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        self._deliveries, sender = map(stack.enter_context, socket.socketpair())
        sender.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._handled = True
        if not self._deferring:
            raise Signalled(number)
        if self.signal is None:
            self.signal, self._signalled_at = number, time.monotonic()
            _say("\nStopping, once the finished steps are saved. Press Ctrl-C again to give up the step in hand.")
        elif number == signal.SIGINT and not self._impatient:
            self._impatient = True
            _say("\nSaving the finished steps. Press Ctrl-C again to stop at once, and lose them.")
        elif number == signal.SIGINT:
            raise Signalled(number)

    def _beat(self) -> None:
        self._beats += 1
        if not self._closed.is_set():
            self._loop.call_later(_TICK_S, self._beat)

    def _watch(self) -> None:
        beats, blocked_s, resisting_s = self._beats, 0.0, 0.0
        for tick_s in self._ticks():
            blocked = beats == self._beats
            beats, blocked_s = self._beats, blocked_s + tick_s if blocked else 0.0
            if self._can_interrupt:
                signal.setitimer(signal.ITIMER_VIRTUAL, _STARVED_CPU_S, _STARVED_CPU_S)
                self._note_unhandled_signal()
            if self._reason is None:
                self._reason = self._overdue(blocked_s)
                if self._reason:
                    self._loop.call_soon_threadsafe(self._cancel)
            elif blocked and self._can_interrupt:
                signal.pthread_kill(self._thread_id, _NUDGE)
            resisting_s = resisting_s + tick_s if blocked and self._reason else 0.0
            if self._reason and self._can_interrupt and resisting_s > self._config.silence_s:
                _say(f"{'error: ' if isinstance(self._reason, Fault) else ''}{self._reason}\n{self.rescue()}".strip())
                os._exit(self._reason.status if isinstance(self._reason, Stopped) else 1)

    def _ticks(self) -> Iterator[float]:
        """Yield each tick's seconds. Only computing lengthens one, so a paused process is not taken for a hung one."""
        while True:
            started, computed = time.monotonic(), time.process_time()
            if self._closed.wait(_TICK_S):
                return
            yield max(_TICK_S, min(time.monotonic() - started, time.process_time() - computed))

    def _note_unhandled_signal(self) -> None:
        with suppress(BlockingIOError):
            for number in self._deliveries.recv(4096, socket.MSG_DONTWAIT):
                if number in STOP_SIGNALS and self._delivered is None:
                    self._delivered = number, time.monotonic()
        if self._delivered and not self._handled and time.monotonic() > self._delivered[1] + _UNHANDLED_S:
            self.signal, self._signalled_at = self._delivered

    def _overdue(self, blocked_s: float) -> Fault | Stopped | None:
        if self._impatient or time.monotonic() > max(self._signalled_at + self.grace_s, self.busy_until):
            return self.stopped()
        if blocked_s > self._config.timeout_s:
            frames = traceback.extract_stack(sys._current_frames()[self._thread_id], limit=6)
            stack = traceback.format_list([frame for frame in frames if frame.filename != __file__][-4:])
            return Fault(f"one call has taken {blocked_s:.0f} s (run.timeout_s). It was at:\n{''.join(stack).rstrip()}")
        return None

    def _cancel(self) -> None:
        if self._task and not self._winding_up:
            self._task.cancel()

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """Raise inside a task that has held the loop since the last nudge, and never in the loop's own code."""
        if self._reason is None:
            return
        task = asyncio.current_task(self._loop)
        before, self._nudged = self._nudged, (self._beats, task)
        if self._nudged == before and task is not None and not _protected.get():
            self._nudged = None
            raise asyncio.CancelledError


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _say(text: str) -> None:
    """Write past sys.stderr, whose lock the interrupted code may hold."""
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))
