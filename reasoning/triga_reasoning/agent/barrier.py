"""Letting calls that come close together reach the engine together, which then reads a group's prompt once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

_PATIENCE_S = 0.25


class LooseBarrier:
    """A barrier that waits only briefly for the harnesses that are still at work."""

    def __init__(self) -> None:
        self._at_work = 0
        self._all_here = asyncio.Event()

    @asynccontextmanager
    async def with_the_others(self) -> AsyncIterator[None]:
        """The body waits for one harness. Afterwards, this waits for the others."""
        self._at_work += 1
        try:
            yield
        finally:
            self._at_work -= 1
        all_here = self._all_here
        if self._at_work:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_S):
                    await all_here.wait()
        if not all_here.is_set():
            all_here.set()
            self._all_here = asyncio.Event()
            await asyncio.sleep(0)  # Those that this has woken go on in the loop's next round.
