"""One ManiSkill task on the CPU back end."""

from typing import Any

import numpy as np
import sapien
import torch

from triga_envs.adapters.maniskill import shortcuts
from triga_envs.adapters.maniskill.task import ManiSkillTask
from triga_envs.protocol import End
from triga_envs.simulator import Outcome, Simulator


class ManiSkill(Simulator):
    """The simulator of one ManiSkill task, with CPU physics.

    It observes what `ManiSkillTask` does, and with pixels the task's `instruction` if it has one.
    """

    replay_safe = True

    @torch.inference_mode()
    def __init__(self, name: str, *, pixels: bool = False, **options: Any) -> None:
        shortcuts.install()
        task = self._task = ManiSkillTask(name, pixels=pixels, **options)
        self._env, self._pixels = task.env, pixels
        self.tasks, self.action_shape, self.about = [name], task.action_shape, task.about
        self.state_names, self.action_names = task.state_names, task.action_names
        self.saturation_limits = task.saturation_limits
        self.steps_a_second = task.env.control_freq

    def time_limit(self, task: int) -> int | None:
        return self._task.time_limit

    def holds_out_starts(self) -> bool:
        return self._task.held_out

    @torch.inference_mode()
    def reset(self, task: int, seed: int) -> None:
        self._env._set_scene_config()  # A new scene takes the process's settings, which another task may have changed.
        _renew_physics(self._env.scene)
        self._task.reset(seed=seed)
        for body in self._env.scene.px.rigid_dynamic_components:
            if not body.kinematic:  # restart the count of still steps after which a body falls asleep
                body.put_to_sleep()
                body.wake_up()
        (self.instruction,) = self._task.instructions() or [""]

    @torch.inference_mode()
    def step(self, action: np.ndarray) -> Outcome:
        reward, over, success = self._task.step(torch.tensor(action[None], dtype=torch.float32))
        self.step_info = {name: value.item() for name, value in self._task.info.items()}
        return Outcome(float(reward), End.TERMINATED if over else End.OPEN, bool(success))

    @torch.inference_mode()
    def observe(self) -> dict[str, np.ndarray | str]:
        obs = {key: rows[0].cpu().numpy() for key, rows in self._task.observe().items()}
        return {**obs, **({"instruction": self.instruction} if self._pixels and self.instruction else {})}

    @torch.inference_mode()
    def render(self) -> np.ndarray | None:
        frames = self._task.render()
        return None if frames is None else frames[0].cpu().numpy()

    @property
    def has_expert(self) -> bool:
        return hasattr(self._env, "expert")

    @torch.inference_mode()
    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self._env.expert(rng)


def _renew_physics(scene: Any) -> None:
    """Move every body into a new PhysX scene.

    PhysX keeps contact caches and a solver order across resets, so an episode with contacts would depend on the
    ones before it, and no run could be resumed exactly. Rebuilding the task instead takes a hundred times as long.
    """
    old = scene.sub_scenes[0]
    # Lights and cameras stay in the first scene, which shares its renderer. A light that moved would shine twice.
    vars(scene).setdefault("first_scene", old)
    entities = [entity for entity in old.entities if entity.find_component_by_type(sapien.physx.PhysxBaseComponent)]
    for entity in entities:
        old.remove_entity(entity)
    physics = sapien.physx.PhysxCpuSystem()
    physics.timestep = scene.px.timestep
    new = sapien.Scene([physics, old.render_system] if scene.can_render() else [physics])
    for entity in entities:
        new.add_entity(entity)
    scene.sub_scenes[0], scene.px = new, physics
