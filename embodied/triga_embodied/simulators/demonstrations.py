"""The settings for recorded demonstrations, which are replayed as an environment."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
from omegaconf import MISSING

from triga import pretrained
from triga.config import Config
from triga_embodied.simulators.base import SimulatorBuilder, SimulatorConfig
from triga_envs import Simulator
from triga_envs.adapters import demonstrations
from triga_envs.adapters.demonstrations.recording import KEYS
from triga_envs.errors import suggest


@dataclass
class DemonstrationsConfig(SimulatorConfig):
    name: str = "demonstrations"
    id: str = MISSING
    """The demonstrations: a LeRobot data set, as a folder or a hub name, or LIBERO's HDF5 files, as a file or a
    folder."""
    pixels: bool = True
    columns: dict[str, str] = field(default_factory=dict)
    """The data set's own names for `image`, `wrist_image`, `right_wrist_image`, `state` and `action`, where they are
    unusual."""

    rewarded: ClassVar[bool] = False
    builder = f"{__name__}:DemonstrationsBuilder"

    @property
    def uses_gpu(self) -> bool:
        return False

    def validate(self, config: Config) -> Iterator[str]:
        if not Path(self.id).expanduser().is_file():
            yield from pretrained.validate_path("env.id", self.id)
        yield from (f"env.columns.{key} is not a key. {suggest(key, KEYS)}" for key in self.columns if key not in KEYS)
        if self.early_end != "terminate" or self.max_steps or self.train_max_steps:
            yield "env=demonstrations ends each episode after one chunk. Unset env.early_end and the time limits."

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {"env.id": self.id}


class DemonstrationsBuilder(SimulatorBuilder[DemonstrationsConfig]):
    process_mb = 300
    slot_mb = 1

    def factory(self) -> Callable[[], Simulator]:
        return partial(demonstrations.make, self._place(), self.settings.columns, self.settings.chunk)

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Return action chunks and states to fit statistics on. See `Recording.sample`."""
        return demonstrations.read(self._place(), tuple(self.settings.columns.items())).sample(self.settings.chunk)

    def _place(self) -> str:
        local = Path(self.settings.id).expanduser()
        return str(local if local.exists() else pretrained.fetch("env.id", self.settings.id, kind="dataset"))
