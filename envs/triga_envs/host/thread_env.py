"""A simulator that holds all its slots on a device, behind the `Env` protocol. It stays in this process."""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triga_envs.errors import RunError, UserError
from triga_envs.machine import WHOLE_GPU
from triga_envs.output import Nonessential
from triga_envs.protocol import Array, Obs, Spec, Starts, Step

_THREAD = ThreadPoolExecutor(1, "simulator")
"""All of a worker's shards share this thread, because a simulator's resets use the process's own random state."""


class ThreadEnv:
    """An `Env` that runs the blocking calls of an object like `Slots` in a thread of this process."""

    spec: Spec
    restarts = 0

    def __init__(self, slots: Any) -> None:
        self._slots, self.spec = slots, slots.spec
        self._videos = Nonessential("a video could not be written")

    @classmethod
    async def start(cls, build: Callable[[], Any]) -> "ThreadEnv":
        return cls(await cls._run(build))

    async def reset(self, slots: Array, starts: Starts) -> Obs:
        return await self._run(self._slots.reset, slots, starts)

    async def step(self, slots: Array, chunks: Array) -> Step:
        step = await self._run(self._slots.step, slots, chunks)
        while self._slots.videos:
            with self._videos.attempt():
                await asyncio.to_thread(self._slots.videos.pop().write)
        return step

    async def demonstrate(self, slots: Array) -> tuple[Array, Step]:
        raise NotImplementedError

    async def close(self) -> None:
        """Have the simulator close. This does not wait, for its thread may be stuck."""
        _THREAD.submit(self._slots.close)

    @staticmethod
    async def _run(work: Callable[..., Any], *args: Any) -> Any:
        def outside_any_capture() -> Any:
            with WHOLE_GPU:  # ManiSkill waits for the whole GPU at every frame.
                return work(*args)

        try:
            return await asyncio.wrap_future(_THREAD.submit(outside_any_capture))
        except UserError:
            raise
        except Exception as error:
            if type(error).__name__ == "AcceleratorError":  # which a new worker may not meet
                raise
            raise RunError(f"the simulator failed:\n{traceback.format_exc().rstrip()}") from None
