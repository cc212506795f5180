"""Workers for algebra, started when needed and killed when late.

Each is driven by a thread of its own, so no signal or particular event loop is involved.
"""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe

from triga_envs import RunError
from triga_envs.host.child import ProcessOptions

_STARTING_S = 120


class _Worker:
    def __init__(self, memory_mb: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "triga_reasoning.grader.worker", str(memory_mb)],
                stdin=theirs.fileno(),
                stdout=2,  # stdout is for results
                env=ProcessOptions().environment(),
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        with suppress(EOFError):
            if self._connection.poll(_STARTING_S) and self._connection.recv():
                return
        self.kill()
        raise RunError("The grader's worker did not start. Check that `import math_verify` works in this Python.")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def equal(self, answer: str, gold: str, timeout_s: float) -> bool:
        try:
            self._connection.send((answer, gold))
            if self._connection.poll(timeout_s):
                return self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            raise ChildProcessError from None
        self.kill()
        raise TimeoutError

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


class Pool:
    """The processes in which the grader does its algebra."""

    def __init__(self, timeout_s: float, memory_mb: int, processes: int) -> None:
        self._timeout_s, self._memory_mb = timeout_s, memory_mb
        self._threads = ThreadPoolExecutor(processes, "grader")
        self._workers: dict[int, _Worker] = {}

    async def equal(self, answer: str, gold: str) -> bool:
        """Have a worker compare two answers.

        It raises TimeoutError, or ChildProcessError if the worker fails. Waiting for a free worker is not timed.
        """
        return await asyncio.wrap_future(self._threads.submit(self._equal, answer, gold))

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        while self._workers:
            self._workers.popitem()[1].kill()

    def _equal(self, answer: str, gold: str) -> bool:
        thread = threading.get_ident()
        if thread not in self._workers or not self._workers[thread].is_alive():
            self._workers[thread] = _Worker(self._memory_mb)
        return self._workers[thread].equal(answer, gold, self._timeout_s)
