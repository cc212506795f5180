"""One simulator process, seen from its parent: starting it, holding it to a deadline, and saying how it failed."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triga_envs.errors import RunError, UserError, pip_install
from triga_envs.host.channel import NOTICE, Channel, unnamed_file
from triga_envs.host.worker import NO_SLOT, Raised, WorkerReply

_BOOT = """
import importlib.util, sys
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("triga_envs", sys.argv[1])
sys.modules["triga_envs"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["triga_envs"])
from triga_envs.host.worker import main
descriptors, sys.argv[1:] = sys.argv[2:], []
main(*map(int, descriptors))
"""
"""Loads this package by its path, so that another venv needs no Triga, and sees nothing else of this one."""
_PERIOD_S = 0.25
_STARTING_PATIENCE = 10
_CLOSING_S = 3


@dataclass(frozen=True)
class ProcessOptions:
    """How to start a simulator's process."""

    python: str | None = None
    """The interpreter that runs the simulator. Unset, it is this one."""
    gpu: bool = False
    """Whether the simulator's process may use its parent's GPU."""
    threads: int = 1
    """The threads that software rendering may use."""
    timeout_s: float = 60
    """The seconds that one reset, step or frame may take."""
    core: int | None = None

    def environment(self) -> dict[str, str]:
        one_thread = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        env = {"LP_NUM_THREADS": str(self.threads if self.threads > 1 else 0), **os.environ, **one_thread}
        if not self.gpu:
            env["CUDA_VISIBLE_DEVICES"] = ""
        if not self.python:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        return env


def interpreter(path: str) -> str:
    """Return the Python at a path, or in the venv there, once it has shown that it can hold a simulator."""
    found = Path(path).expanduser().absolute()  # not resolved: a venv's interpreter is a link out of the venv
    found = found / "bin/python" if found.is_dir() else found
    probe = "import sys; print(*sys.version_info[:2]); import numpy"
    try:
        result = subprocess.run([found, "-c", probe], capture_output=True, stdin=subprocess.DEVNULL, cwd="/")
        version = tuple(map(int, result.stdout.split()))
    except OSError as error:
        raise UserError(f"env.python={path}: {found} cannot be run: {error.strerror}.") from None
    except ValueError:
        version = ()
    if version < (3, 10):
        raise UserError(f"env.python={path} is not Python 3.10 or later.")
    if result.returncode:
        raise UserError(f"env.python={path} has no working NumPy. Run {pip_install(str(found), 'numpy')}.")
    return str(found)


class Crash(Exception):
    """A simulator raised, died or hung."""

    def __init__(self, what: str, where: str, slot: int) -> None:
        super().__init__(f"{what}.\n{where}".strip())
        self.what, self.slot = what, slot


class Child:
    """One simulator's process, as its parent calls it."""

    def __init__(self, launch: ProcessOptions) -> None:
        self._timeout_s, self._busy = launch.timeout_s, False
        self._channel, self._stacks = Channel(unnamed_file()), unnamed_file()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            descriptors = [theirs.fileno(), self._channel.descriptor, self._stacks]
            package = Path(__file__).parent.with_name("__init__.py")
            self._process = subprocess.Popen(
                [launch.python or sys.executable, "-c", _BOOT, package, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is for results
                env=launch.environment(),
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self.pid = self._process.pid
        if launch.core is not None:
            os.sched_setaffinity(self.pid, {launch.core})

    async def call(self, method: str, *args: Any) -> WorkerReply:
        """Call a method of the child's simulators. After a `Crash`, the process is of no more use."""
        self._busy = True
        try:
            self._socket.send(self._channel.write((method, args)))
            notice = await self._notice(self._timeout_s * (_STARTING_PATIENCE if method == "start" else 1))
        except ConnectionError:
            notice = b""
        if not notice:
            raise self._crash(await self._death())
        self._busy, reply = False, self._channel.read(notice)
        if isinstance(reply, UserError | RunError):
            raise reply
        if isinstance(reply, Raised):
            raise self._crash(f"raised {reply.traceback.splitlines()[-1].removesuffix('.')}", reply.traceback)
        return reply

    async def close(self) -> None:
        """Let an idle simulator close, then end the process and any that it started."""
        self._socket.close()
        try:
            await self._exit(0 if self._busy else _CLOSING_S)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            self._channel.close()
            os.close(self._stacks)

    async def _notice(self, patience_s: float) -> bytes:
        """Wait for the process's next notice, which is empty if it has ended.

        Silence is counted in waits, so that a pause of this process does not count.
        """
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        latest, silence = self._channel.last_heartbeat(), 0.0
        loop.add_reader(self._socket, ready.set)
        try:
            while True:
                timer = loop.call_later(_PERIOD_S, ready.set)
                await ready.wait()
                timer.cancel()
                ready.clear()
                with suppress(BlockingIOError):
                    return self._socket.recv(NOTICE.size)
                if self._process.poll() is not None:  # a process of its own may hold the socket open
                    return b""
                before, latest = latest, self._channel.last_heartbeat()
                silence = silence + _PERIOD_S if latest == before else 0
                if silence >= patience_s:
                    self._process.send_signal(signal.SIGUSR1)
                    await asyncio.sleep(_PERIOD_S)
                    raise self._crash(f"made no progress for {patience_s:g} s (env.timeout_s)")
        finally:
            loop.remove_reader(self._socket)

    async def _death(self) -> str:
        status = await self._exit(_CLOSING_S)
        if status is None:
            return "closed its connection"
        if status >= 0:
            return f"exited with status {status}"
        hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
        return f"died of signal {-status} ({signal.strsignal(-status)}){hint}"

    async def _exit(self, patience_s: float) -> int | None:
        for _ in range(round(100 * patience_s)):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.01)
        return self._process.poll()

    def _crash(self, what: str, where: str | None = None) -> Crash:
        heartbeats, slot = self._channel.last_heartbeat()
        stacks = os.pread(self._stacks, 2**14, 0).decode(errors="replace")
        return Crash(what, where or stacks.partition("\nExtension modules")[0], slot if heartbeats else NO_SLOT)
