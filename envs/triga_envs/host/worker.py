"""Inside a simulator process: answers calls until its parent goes away."""

import faulthandler
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from triga_envs import output
from triga_envs.errors import RunError, UserError
from triga_envs.host.channel import NOTICE, Channel
from triga_envs.host.rules import Rules
from triga_envs.host.slots import Slots
from triga_envs.host.trajectory import Trajectory
from triga_envs.host.video import Video
from triga_envs.machine import die_with_parent, ignore_stop_signals
from triga_envs.simulator import Simulator

NO_SLOT = -1


class WorkerReply(NamedTuple):
    """What a simulator's process answers to a call."""

    value: Any
    digests: list[int]
    """A checksum of the last observation and the return, for each slot of the call."""
    videos: list[Video]
    trajectories: list[Trajectory]
    warnings: list[str]


class Raised(NamedTuple):
    """What a simulator's process answers if a call has failed."""

    traceback: str


class _Server(logging.Handler):
    """Answers the parent's calls. It also keeps the adapters' warnings, for the parent to show once."""

    slots: Slots | None = None

    def __init__(self, channel: Channel) -> None:
        super().__init__(logging.WARNING)
        self._channel = channel
        self._warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(record.getMessage())

    def answer(self, notice: bytes) -> bytes:
        try:
            self._channel.heartbeat(NO_SLOT)
            method, args = self._channel.read(notice)
            value = self._start(*args) if method == "start" else getattr(self.slots, method)(*args)
            assert self.slots
            digests = [] if method in ("start", "replay") else self.slots.digests(args[0])
            reply = WorkerReply(value, digests, self.slots.videos, self.slots.trajectories, self._warnings)
            self.slots.videos, self.slots.trajectories, self._warnings = [], [], []
            return self._channel.write(reply)
        except (UserError, RunError) as error:
            return self._channel.write(error)
        except BaseException:  # a simulator may call sys.exit
            return self._channel.write(Raised(traceback.format_exc().rstrip()))

    def _start(self, make: Callable[[], Simulator], rules: Rules, slots: list[int]) -> Any:
        simulators = {}
        for slot in slots:
            self._channel.heartbeat(NO_SLOT)
            simulators[slot] = make()
        self.slots = Slots(simulators, rules, self._channel.heartbeat)
        return self.slots.spec


def main(link: int, memory: int, stacks: int) -> None:
    """Answer the parent's calls until it goes away.

    The arguments are file descriptors. Where this process crashes or hangs is written to `stacks`.
    """
    ignore_stop_signals()
    die_with_parent()
    output.never_fail("stdout", "stderr")
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    server, parent = _Server(Channel(memory)), socket.socket(fileno=link)
    logging.getLogger("triga").addHandler(server)
    logging.getLogger("triga").propagate = False
    with suppress(ConnectionError):
        while notice := parent.recv(NOTICE.size, socket.MSG_WAITALL):
            parent.sendall(server.answer(notice))
    if server.slots:
        server.slots.close()
    sys.stdout.flush()
    os._exit(0)  # renderers tend to crash in an interpreter that is shutting down
