"""BEHAVIOR's settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from triga.builders import EnvResources
from triga.config import Config
from triga.config.base import Slots
from triga.config.schema import Positive, within
from triga_embodied.simulators.base import ImageSize, SimulatorBuilder, SimulatorConfig
from triga_envs import Simulator
from triga_envs.adapters import behavior


@dataclass
class BehaviorConfig(SimulatorConfig):
    """The settings of `env=behavior`."""

    name: str = "behavior"
    id: str = "turning_on_radio"
    """The name of one of the 2025 challenge's 50 tasks."""
    num_envs: Slots = 1
    """The number of episodes that run at once. Each takes a process with a scene of its own."""
    timeout_s: Positive = 300.0
    pixels: bool = True
    image_size: ImageSize = 224
    """The side of the head camera's square frames, in pixels."""
    wrist_image_size: Annotated[int | None, within(8, 4096)] = None
    """The side of the wrist cameras' square frames, in pixels. Unset, it is `env.image_size`."""
    instruction: str | None = None
    """The instruction that the policy gets. Unset, it is the task's name."""

    builder = f"{__name__}:BehaviorBuilder"

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if not self.pixels or self.device == "cpu":
            yield "env=behavior renders on a GPU. Set env.pixels=true and env.device=auto."
        if self.processes:
            yield "env=behavior has a process for each of env.num_envs. Set env.processes=null."

    def smoke_limits(self) -> dict[str, int]:
        return self._time_limits(2)


class BehaviorBuilder(SimulatorBuilder[BehaviorConfig]):
    """The builder of `env=behavior`."""

    process_mb = 0
    slot_mb = 16_000

    def factory(self) -> Callable[[], Simulator]:
        return partial(behavior.make, self.settings.id, **self._pick("image_size", "wrist_image_size", "instruction"))

    def _processes(self, resources: EnvResources) -> int:
        return resources.slots
