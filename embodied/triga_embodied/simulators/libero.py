"""LIBERO's settings and evaluation protocols."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from triga.config import Config, EvalProtocol
from triga.config.schema import NonNegative
from triga_embodied.simulators.base import ImageSize, SettleSteps, SimulatorBuilder, SimulatorConfig
from triga_envs import Simulator
from triga_envs.adapters import libero

_SCENE_MB = 1200
_SCRIPT = {"image_size": 256, "settle_steps": 10, "settle_gripper": -1, "script_seed": 0, "eval_early_end": "terminate"}
_RLINF = {"settle_steps": 15, "settle_gripper": 0, "max_steps": 512, "eval_early_end": "never"}


@dataclass
class LiberoConfig(SimulatorConfig):
    name: str = "libero"
    id: str = "libero_spatial"
    """LIBERO's suites, or their tasks by number or name, joined with +, as in `libero_goal`, `spatial+10/3` or
    `libero_130`. `spatial_pro` is LIBERO-PRO's four perturbations of a suite, `spatial_swap` one of them, and
    `libero_pro` all sixteen."""
    pixels: bool = True
    image_size: ImageSize = 256
    """The side of each square frame, in pixels."""
    wrist_camera: bool = True
    """Whether the wrist camera is rendered. Turn it off for a policy that does not look at it."""
    settle_steps: SettleSteps = None
    """The number of idle steps before an episode, in which the objects fall into place. Unset, it is as many as the
    evaluation protocol that `eval.protocol` names has."""
    reach_reward: NonNegative = 0.0
    """The reward for each metre that the gripper gains on the task's first object, beside the 1 for success."""

    builder = f"{__name__}:LiberoBuilder"
    remedies: ClassVar[Mapping[str, str]] = {"no reward": "Shape it, as env.reach_reward=1 does"}
    protocols: ClassVar[tuple[EvalProtocol, ...]] = (
        EvalProtocol("openvla", env=_SCRIPT),
        EvalProtocol("openpi", env=_SCRIPT | {"script_seed": 7}),
        EvalProtocol("rlinf", temperature=1.6, env=_SCRIPT | _RLINF),
    )

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if not self.pixels:
            yield "env=libero shows its objects only to cameras. Set env.pixels=true."

    def smoke_limits(self) -> dict[str, int]:
        return self._time_limits(2)


class LiberoBuilder(SimulatorBuilder[LiberoConfig]):
    process_mb = 1600
    slot_mb = 30

    def factory(self) -> Callable[[], Simulator]:
        protocol = self.config.env_settings
        options = {name: protocol[name] for name in ("settle_steps", "settle_gripper", "script_seed")}
        options |= self._pick("image_size", "wrist_camera", "reach_reward")
        return partial(libero.make, self.settings.id, **options)

    def host_bytes(self, slots: int, cores: int) -> int:
        """Estimate the simulators' memory.

        A process shares a scene among its slots, but each slot may be on another scene.
        """
        one_scene = re.fullmatch(r"(libero.)?(spatial|goal)|[^+,]+/[^+,]+", self.settings.id.lower())
        further_scenes = 0 if one_scene else slots - min(slots, self.settings.processes or cores)
        return super().host_bytes(slots, cores) + further_scenes * _SCENE_MB * 2**20
