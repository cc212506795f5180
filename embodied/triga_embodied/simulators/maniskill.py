"""ManiSkill's settings, and the choice between its CPU and GPU physics."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar

from omegaconf import MISSING

from triga.builders import EnvResources
from triga.config import Config
from triga.config.schema import one_of
from triga_embodied.simulators.base import SimulatorBuilder, SimulatorConfig
from triga_envs import Env, Simulator, UserError
from triga_envs.adapters import maniskill
from triga_envs.adapters.maniskill.physx import NoPhysX

log = logging.getLogger("triga.envs")


@dataclass
class ManiSkillConfig(SimulatorConfig):
    """The settings of `env=maniskill`."""

    name: str = "maniskill"
    id: str = MISSING
    """ManiSkill's tasks, joined with +. They must have actions of one size."""
    plugin: str | None = None
    """A file or a module that is imported first, to register a task of your own."""
    camera: str | None = None
    """The name of the sensor that gives `image`. Unset, it is the task's first."""
    cameras: list[str] | None = None
    """The names of all the sensors to observe, in the order in which a policy reads them. Unset, they are `env.camera`
    and any one on the wrist."""
    depth: bool = False
    """Whether each camera also gives a depth map, in metres, which `policy=cnn` reads."""
    physics: Annotated[str, one_of("auto", "cpu", "gpu")] = "auto"
    """Where ManiSkill simulates. `auto` is the GPU that it renders on, if there is one and PhysX's GPU library can be
    had."""
    reward: Annotated[str, one_of("task", "grasp")] = "task"
    """Which reward is used. `task` is the task's own. `grasp` is RL4VLA's, for the Bridge tasks. Its score is 0.1 for a
    grasp, 0.1 for holding it and 1 for success while grasping, and a step earns the change in that score."""
    shader: Annotated[str | None, one_of("minimal", "default", "rt", "rt-med", "rt-fast")] = None
    """ManiSkill's shader pack for the policy's cameras. Unset, it is the task's, which is usually `minimal`."""
    partial_resets: bool = True
    """Whether GPU physics may reset some environments while others run on. Turn it off for a task in which that
    disturbs the others."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the task's constructor, such as `control_mode` and `reward_mode`."""

    builder = f"{__name__}:ManiSkillBuilder"
    advice: ClassVar[Mapping[str, str]] = {"no reward": "Shape it, as env.kwargs.reward_mode=normalized_dense does"}

    @property
    def uses_gpu(self) -> bool:
        return self.device != "cpu" if self.physics != "cpu" else super().uses_gpu

    @property
    def steps_in_processes(self) -> bool:
        """Whether the physics runs in child processes.

        On a GPU, all its slots are one batched scene in the env worker.
        """
        return "cpu" in (self.device, self.physics) or bool(self.python)

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if self.camera and self.cameras:
            yield "env.camera and env.cameras both choose the main camera. Put it first in env.cameras."
        if self.depth and not self.pixels:
            yield "env.depth=true has no camera to measure with, because env.pixels=false."
        if self.physics == "gpu" and (self.device == "cpu" or self.python):
            yield "env.physics=gpu runs in the env worker, and renders there. Set env.device=auto and env.python=null."

    def smoke_limits(self) -> dict[str, int]:
        return self._time_limits(4) if self.max_steps else {}


class ManiSkillBuilder(SimulatorBuilder[ManiSkillConfig]):
    """The builder of `env=maniskill`, which chooses between its CPU and GPU physics."""

    process_mb = 600
    slot_mb = 15

    def factory(self) -> Callable[[], Simulator]:
        return partial(maniskill.make, self.settings.id, **self._task_options())

    def host_bytes(self, slots: int, cores: int, gpu: bool) -> int:
        """On a GPU, its slots are one scene, which shares its meshes."""
        if gpu and not self.settings.steps_in_processes:
            return (2 * self.process_mb + slots) * 2**20
        return super().host_bytes(slots, cores, gpu)

    async def start(self, resources: EnvResources) -> Env:
        settings, has_gpu = self.settings, self._has_gpu(resources)
        if settings.physics == "gpu" and not has_gpu:
            raise UserError(
                "env.physics=gpu, but the env worker has no GPU. Set env.physics=auto, or see `triga plan`."
            )
        if has_gpu and not settings.steps_in_processes and not resources.keeps_trajectories:
            options = {"grouped": self.config.rollout.group_size > 1, "partial_resets": settings.partial_resets}
            try:
                return await maniskill.start_batched(
                    settings.id, self.rules(), resources.slots, **options, **self._task_options()
                )
            except NoPhysX as error:
                if settings.physics == "gpu":
                    raise
                log.warning(
                    f"{error} ManiSkill falls back to env.physics=cpu, which is slower, and renders on the GPU."
                )
        return await super().start(resources)

    def _task_options(self) -> dict[str, Any]:
        return self._pick("pixels", "camera", "cameras", "depth", "plugin", "reward", "shader", "kwargs")
