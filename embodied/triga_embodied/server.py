"""`triga serve` for a robot's policy: a chunk of actions for each observation."""

import asyncio
import itertools
import signal
from typing import Any

from triga.builders import Address
from triga.config import Config
from triga.policy import Policy
from triga.results import progress
from triga.rollout.engine import Engine
from triga_embodied import openpi
from triga_embodied.inference import RobotPolicy
from triga_envs import Spec


class _Client:
    """A client's noise is keyed by the number of its request, so no other client changes its actions."""

    def __init__(self, policy: RobotPolicy) -> None:
        self._policy, self._numbers = policy, itertools.count()

    async def answer(self, request: Any) -> dict[str, Any]:
        obs = await asyncio.to_thread(self._policy.read, request)
        return {"actions": await self._policy.act(obs, next(self._numbers))}

    def close(self) -> None:
        """It holds nothing."""


async def serve(config: Config, spec: Spec, policy: Policy, engine: Engine, address: Address) -> None:
    """Serve until SIGTERM or Ctrl-C. The policy runs in the engine's thread, so health checks never wait for it."""
    served, stop = RobotPolicy(config, spec, policy, engine), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with openpi.listening(address, served.metadata, lambda: _Client(served)) as url:
        progress.say(f"Serving policy={config.policy.name} at {url}")
        await stop.wait()
