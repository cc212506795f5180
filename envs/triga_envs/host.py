"""Simulators in child processes, behind the `Env` protocol."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from triga_envs import machine
from triga_envs.errors import Fault
from triga_envs.protocol import Array, Obs, Packed, Spec, Starts, Step
from triga_envs.slots import Simulator
from triga_envs.worker import HEADER, frame

_ONE_CORE = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
"""A child takes one thread, and no CUDA context, which ManiSkill would open merely to fork its random state."""


class _Child:
    """One process, which holds a contiguous run of slots."""

    def __init__(self, slots: list[int]) -> None:
        self.slots = slots
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "triga_envs.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is for results
                env=os.environ | _ONE_CORE | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )

    async def call(self, method: str, *args: Any) -> Any:
        try:
            await asyncio.get_running_loop().sock_sendall(self._socket, frame((method, args)))
            reply = pickle.loads(await self._read(*HEADER.unpack(await self._read(HEADER.size))))
        except ConnectionError:
            status = self._process.wait()
            raise Fault(f"a simulator process died with status {status} during {method}.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    async def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        rest = memoryview(buffer)
        while rest:
            count = await asyncio.get_running_loop().sock_recv_into(self._socket, rest)
            if count == 0:
                raise ConnectionError
            rest = rest[count:]
        return buffer

    def pin(self, core: int) -> None:
        os.sched_setaffinity(self._process.pid, {core})

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()


class ProcessEnv:
    """An `Env` whose slots are spread over child processes that step at the same time."""

    spec: Spec

    def __init__(self, slots: int, processes: int) -> None:
        self._children = [_Child(part.tolist()) for part in np.array_split(np.arange(slots), min(slots, processes))]
        # Woken together, children tend to queue on their parent's core. With one for each core, each gets its own.
        cores = machine.cores()
        if len(cores) == len(self._children):
            for child, core in zip(self._children, cores, strict=True):
                child.pin(core)

    @classmethod
    async def start(cls, make: Callable[[], Simulator], slots: int, processes: int) -> "ProcessEnv":
        """`make` is pickled, and called in a child once for each slot."""
        env = cls(slots, processes)
        try:
            env.spec, *_ = await _gather([child.call("start", make, child.slots) for child in env._children])
        except BaseException:
            await env.close()
            raise
        return env

    async def reset(self, slots: Array, starts: Starts) -> Obs:
        return await self._call("reset", slots, lambda at: [Starts(starts.task[at], starts.seed[at], starts.record)])

    async def step(self, slots: Array, chunks: Array) -> Step:
        return await self._call("step", slots, lambda at: [chunks[at]])

    async def demonstrate(self, slots: Array) -> tuple[Array, Step]:
        return await self._call("demonstrate", slots, lambda at: [])

    async def close(self) -> None:
        for child in self._children:
            child.close()

    async def _call(self, method: str, slots: Array, arguments: Callable[[np.ndarray], list]) -> Any:
        shares = [(child, (slots >= child.slots[0]) & (slots <= child.slots[-1])) for child in self._children]
        return _join(await _gather([child.call(method, slots[at], *arguments(at)) for child, at in shares if at.any()]))


async def _gather(calls: list) -> list:
    """Await every call before raising, so that none is left reading from a closed socket."""
    replies = await asyncio.gather(*calls, return_exceptions=True)
    for reply in replies:
        if isinstance(reply, BaseException):
            raise reply
    return replies


def _join(parts: Sequence[Any]) -> Any:
    """Concatenate the arrays of replies that have the same structure. An observation with no rows is empty."""
    first = parts[0]
    if isinstance(first, dict):
        parts = [part for part in parts if part]
        return {key: _join([part[key] for part in parts]) for key in (parts[0] if parts else ())}
    if isinstance(first, tuple):
        fields = [_join(field) for field in zip(*parts, strict=True)]
        return type(first)(*fields) if isinstance(first, Step | Packed) else tuple(fields)
    return np.concatenate(parts)
