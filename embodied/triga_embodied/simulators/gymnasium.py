"""The settings for any Gymnasium environment."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar

from omegaconf import MISSING

from triga.config import Config
from triga.config.schema import one_of
from triga_embodied.simulators.base import SimulatorBuilder, SimulatorConfig
from triga_envs import Simulator, gymnasium


@dataclass
class GymnasiumConfig(SimulatorConfig):
    """The settings of `env=gymnasium`."""

    name: str = "gymnasium"
    id: str = MISSING
    """A registered Gymnasium id, or `FILE.py:NAME` or `module:NAME`, where NAME makes an environment or a
    `Simulator`."""
    plugin: str | None = None
    """A file or a module that is imported first, to register the id."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the environment's constructor."""
    camera: str | None = None
    """The key of the observation's picture that gives `image`, with dots if it is nested. Unset, it is the first that
    is not a wrist camera's."""
    cameras: Annotated[str, one_of("by_name", "in_order")] = "by_name"
    """How an observation's pictures get their roles. `by_name` knows a wrist camera by its key, and with `env.pixels`
    reads channels-first pictures. `in_order` takes the first picture as `image` and the second as `wrist_image`."""

    builder = f"{__name__}:GymnasiumBuilder"
    scales_actions: ClassVar[bool] = True

    @property
    def uses_gpu(self) -> bool:
        return self.device == "gpu"

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if self.camera and self.cameras == "in_order":
            yield f"env.camera={self.camera} chooses a picture by its name. Set env.cameras=by_name."
        if self.early_end == "never":
            yield "env=gymnasium cannot step an episode that has terminated. Set env.early_end=terminate."

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {"env.id": self.id.rpartition(":")[0]}


class GymnasiumBuilder(SimulatorBuilder[GymnasiumConfig]):
    """The builder of `env=gymnasium`."""

    def factory(self) -> Callable[[], Simulator]:
        settings = self.settings
        longest = max(settings.max_steps or 0, settings.train_max_steps or 0)
        options = self._pick("plugin", "kwargs", "pixels", "camera")
        options["allow"] = self.config.run.allow
        by_name = settings.cameras == "by_name"
        return partial(gymnasium.make, settings.id, longest=longest, cameras_by_name=by_name, **options)
