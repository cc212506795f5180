"""The settings for recorded demonstrations, which are replayed as an environment."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from omegaconf import MISSING

from triga import UserError, pretrained
from triga.config import Config
from triga.config.schema import within
from triga_embodied.simulators.base import SimulatorBuilder, SimulatorConfig, validate_bounds
from triga_envs import Simulator, Spec
from triga_envs.actions import ActionRange
from triga_envs.adapters import demonstrations
from triga_envs.adapters.demonstrations.recording import KEYS
from triga_envs.adapters.demonstrations.replay import held_out_episodes
from triga_envs.errors import suggest

if TYPE_CHECKING:
    from triga.batch import Batch


@dataclass
class DemonstrationsConfig(SimulatorConfig):
    """The settings of `env=demonstrations`."""

    name: str = "demonstrations"
    id: str = MISSING
    """The demonstrations: a LeRobot data set, as a folder or a hub name, or the HDF5 files of LIBERO, robomimic,
    RoboCasa or ManiSkill, as a file or a folder."""
    pixels: bool | None = None  # type: ignore[assignment]
    """Whether the policy observes the frames and the instruction. Otherwise it gets only the recorded state. Unset, it
    observes any frames that it can read."""
    scene_state: bool = True
    """Whether a LeRobot data set's state goes on with its `observation.environment_state`, and without frames, with all
    its other `observation.*` numbers. Turn it off if the robot will not have those."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The data set's own names for `image`, `wrist_image`, `right_wrist_image`, `state` and `action`, where they are
    unusual. For `state` and `action`, a list of names is laid end to end."""
    held_out: Annotated[float, within(0, 0.5)] = 0.05
    """The share of the demonstrations that is kept from training, to measure `eval/loss` on. At least one
    demonstration is, unless there are fewer than five."""
    action_low: list[Any] | None = None
    """The lower bound of each number of an action, or null where it has none. Set the bounds if the policy is to act
    in `env=gymnasium`, which scales actions to them. A data set from `triga record` knows its own."""
    action_high: list[Any] | None = None
    """The upper bounds, to go with `env.action_low`."""
    success_classifier: str | None = None
    """A folder from `triga fit-success`. Under `algorithm=recap`, it gives the rewards, in place of the data set's."""

    rewarded: ClassVar[bool] = False
    identity: ClassVar[tuple[str, ...]] = (*SimulatorConfig.identity, "success_classifier")
    builder = f"{__name__}:DemonstrationsBuilder"

    @property
    def uses_gpu(self) -> bool:
        return False

    def validate(self, config: Config) -> Iterator[str]:
        if not Path(self.id).expanduser().is_file():
            yield from pretrained.validate_path("env.id", self.id)
        for key, names in self.columns.items():
            is_list = isinstance(names, list) and names and all(isinstance(name, str) for name in names)
            if key not in KEYS and not re.fullmatch(r"camera\d+_image", key):
                yield f"env.columns.{key} is not a key. {suggest(key, KEYS)}"
            elif not isinstance(names, str) and not (is_list and key in ("state", "action")):
                yield f"env.columns.{key}={names} must be a column's name. Only the state and the action take a list."
        yield from validate_bounds(self.action_low or [], self.action_high or [])
        if self.success_classifier and config.algorithm.family != "recap" and config.trains:
            yield f"env.success_classifier gives rewards, which algorithm={config.algorithm.name} does not read."
        if self.early_end != "terminate" or self.max_steps or self.train_max_steps:
            yield "env=demonstrations ends each episode after one chunk. Unset env.early_end and the time limits."

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {"env.id": self.id, "env.success_classifier": self.success_classifier}


class DemonstrationsBuilder(SimulatorBuilder[DemonstrationsConfig]):
    """The builder of `env=demonstrations`."""

    process_mb = 300
    slot_mb = 1

    def factory(self) -> Callable[[], Simulator]:
        options: dict[str, Any] = self._pick("held_out", "scene_state")
        options |= {"pixels": self._pixels(), "bounds": self._bounds()}
        return partial(demonstrations.make, self._place(), self.settings.columns, self.settings.chunk, **options)

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Return action chunks and states to fit statistics on. See `Recording.sample`."""
        columns = demonstrations.hashable(self.settings.columns)
        recording = demonstrations.read(self._place(), columns, True, self._bounds(), self.settings.scene_state)
        return recording.sample(self.settings.chunk)

    def recorded_episodes(self, path: str, spec: Spec) -> Iterator[Batch]:
        """Yield its own episodes, but for those that are held out."""
        from triga_embodied.simulators import recorded
        from triga_embodied.success import classifier

        settings, has_frames = self.settings, any(name.endswith("image") for name in spec.shapes)
        read = partial(demonstrations.read, self._place(), demonstrations.hashable(settings.columns))
        recording, outcomes = read(has_frames, self._bounds(), settings.scene_state), None
        if settings.success_classifier:
            if not read(None).has_frames:
                raise UserError(f"env.success_classifier judges pictures, and {settings.id} has none.")
            outcomes = partial(classifier.load(settings.success_classifier, self.config.run).outcomes, read(True))
        numbers = np.flatnonzero(~held_out_episodes(len(recording.lengths), settings.held_out))
        return recorded.batches(recording, numbers.tolist(), spec, "terminate", outcomes)

    def _pixels(self) -> bool | None:
        return self.settings.pixels if self.config.policy.reads_frames else False

    def _bounds(self) -> tuple[ActionRange, ...]:
        pairs = zip(self.settings.action_low or (), self.settings.action_high or (), strict=True)
        return tuple(ActionRange(low, high, "float32") for low, high in pairs)

    def _place(self) -> str:
        local = Path(self.settings.id).expanduser()
        if local.exists():
            return str(local)
        return str(pretrained.fetch("env.id", self.settings.id, kind="dataset", allow=self.config.run.allow))
