"""What the settings of every robot policy share."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING

from triga.config import Address, Config, PolicyConfig

if TYPE_CHECKING:
    from triga.engine import Engine
    from triga.policy import Policy
    from triga_envs import Spec


@dataclass
class RobotPolicyConfig(PolicyConfig):
    def server(self) -> Callable[[Config, Spec, Policy, Engine, Address], Coroutine[None, None, None]]:
        from triga_embodied.server import serve

        return serve
