"""A simulator that holds all its slots on a device, behind the `Env` protocol. It stays in this process."""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triga_envs.errors import RunError, UserError
from triga_envs.protocol import Array, Obs, Spec, Starts, Step


class ThreadEnv:
    """Builds and calls it in one thread. It has the blocking calls of `Slots`."""

    spec: Spec
    restarts = 0

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "simulator")
        self._slots: Any = None

    @classmethod
    async def start(cls, build: Callable[[], Any]) -> "ThreadEnv":
        env = cls()
        env._slots = await env._run(build)
        env.spec = env._slots.spec
        return env

    async def reset(self, slots: Array, starts: Starts) -> Obs:
        return await self._run(self._slots.reset, slots, starts)

    async def step(self, slots: Array, chunks: Array) -> Step:
        step = await self._run(self._slots.step, slots, chunks)
        while self._slots.films:
            await asyncio.to_thread(self._slots.films.pop().write)
        return step

    async def demonstrate(self, slots: Array) -> tuple[Array, Step]:
        raise NotImplementedError

    async def close(self) -> None:
        """Does not wait, for the thread may be stuck."""
        self._thread.submit(self._slots.close)
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return await asyncio.wrap_future(self._thread.submit(work, *args))
        except UserError:
            raise
        except Exception as error:
            if type(error).__name__ == "AcceleratorError":  # which a new worker may not meet
                raise
            raise RunError(f"the simulator failed:\n{traceback.format_exc().rstrip()}") from None
