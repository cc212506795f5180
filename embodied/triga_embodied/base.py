"""What the settings of every robot policy share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from triga.config import Address, Config, PolicyConfig

if TYPE_CHECKING:
    from triga.engine import Engine
    from triga.policy import Policy
    from triga_envs import Spec


@dataclass
class RobotPolicyConfig(PolicyConfig):
    def serve(self, config: Config, address: Address, load: Callable[[], tuple[Spec, Policy, Engine]]) -> None:
        from triga_embodied.server import serve

        asyncio.run(serve(config, *load(), address))
