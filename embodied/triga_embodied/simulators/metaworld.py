"""MetaWorld's settings and evaluation protocols."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, ClassVar

from triga.config import EvalProtocol, PolicyConfig
from triga.config.schema import NonNegative, one_of
from triga_embodied.simulators.base import ImageSize, SettleSteps, SimulatorBuilder, SimulatorConfig
from triga_envs import Simulator
from triga_envs.adapters import metaworld
from triga_envs.host.rules import EARLY_ENDS


@dataclass
class MetaWorldConfig(SimulatorConfig):
    """The settings of `env=metaworld`."""

    name: str = "metaworld"
    id: str = "reach-v3"
    """MetaWorld's tasks, or the sets `MT10`, `MT25`, `MT50`, `ML45_train` and `ML45_test`, joined with +."""
    early_end: Annotated[str, one_of(*EARLY_ENDS)] = "never"
    """What happens at success. MetaWorld pays for every step, so an episode that ended there would earn less than one
    that goes on."""
    sparse: bool = False
    """Whether each step of success pays 1, in place of MetaWorld's shaped reward. That is then not computed, and
    nor is any `info/NAME` but success."""
    expert_noise: NonNegative = 0.0
    """The standard deviation of the noise that is added to the expert's actions as they run. Its labels stay clean, so
    its demonstrations show how to recover from mistakes."""
    one_hot: bool | None = None
    """Whether `state` ends with a one-hot vector over the 50 tasks. Unset, it does if `env.id` has several. With
    `env.pixels` it never does, since the instruction names the task."""
    image_size: ImageSize = 128
    """The side of each square frame, in pixels."""
    camera: str = "corner4"
    """The name of the camera that gives `image`."""
    extra_cameras: list[str] = field(default_factory=list)
    """The names of further cameras to observe, such as `[gripperPOV, topview]`, in the order in which a policy reads
    them."""
    effects: bool = False
    """Whether frames have the shadows, reflections and multisampling that stock MetaWorld draws. In software they cost
    ten times the rest."""
    settle_steps: SettleSteps = None
    """The number of idle steps before an episode, in which the objects fall into place. Unset, it is as many as the
    evaluation protocol that `eval.protocol` names has."""

    builder = f"{__name__}:MetaWorldBuilder"
    advice: ClassVar[Mapping[str, str]] = {"no reward": "Shape it, as env.sparse=false does"}

    def protocols(self, policy: PolicyConfig) -> tuple[EvalProtocol, ...]:
        to_the_end = {"eval_early_end": "never"}
        return (
            EvalProtocol("metaworld", env={"settle_steps": 0, "trials": 50, **to_the_end}),
            EvalProtocol("rlinf", env={"settle_steps": 16, "trials": 10, "max_steps": 100, **to_the_end}),
        )

    def smoke_limits(self) -> dict[str, int]:
        return self._time_limits(8)


class MetaWorldBuilder(SimulatorBuilder[MetaWorldConfig]):
    """The builder of `env=metaworld`."""

    process_mb = 400
    slot_mb = 30

    def factory(self) -> Callable[[], Simulator]:
        options = {name: self.config.env_settings[name] for name in ("settle_steps", "trials")}
        options |= self._pick(
            "pixels", "one_hot", "sparse", "expert_noise", "image_size", "camera", "extra_cameras", "effects"
        )
        return partial(metaworld.make, self.settings.id, **options)
