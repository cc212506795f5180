"""One ManiSkill task on the CPU back end."""

import io
import re
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import mani_skill.envs  # noqa: F401  (registers the stock tasks)
import numpy as np
import sapien
import torch
from mani_skill.utils import assets
from mani_skill.utils.common import flatten_state_dict
from mani_skill.utils.registration import REGISTERED_ENVS

import triga_envs.maniskill.reach_named_cube  # noqa: F401  (registers ours)
from triga_envs import vulkan
from triga_envs.errors import UserError, suggest
from triga_envs.protocol import End, Spec
from triga_envs.slots import Outcome, Simulator

_EARLY_ENDS = {"terminate": End.TERMINATED, "truncate": End.TRUNCATED, "never": End.OPEN}
_VIDEO_CAMERA = {"width": 256, "height": 256, "shader_pack": "minimal"}


class ManiSkill(Simulator):
    """Observes `state`. With `pixels`: `image`, a `state` without objects, and the task's `instruction` if any."""

    def __init__(
        self,
        task: str,
        *,
        pixels: bool = False,
        chunk: int = 1,
        max_steps: int | None = None,
        train_max_steps: int | None = None,
        early_end: str = "terminate",
        blank_images: bool = False,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._pixels, self._early_end, self._blank_images = pixels, _EARLY_ENDS[early_end], blank_images
        self._env = _build(task, "rgb" if pixels else "state", kwargs or {})
        max_steps = max_steps or REGISTERED_ENVS[task].max_episode_steps
        if max_steps is None:
            raise UserError(f"{task} has no time limit of its own. Set env.max_steps.")
        self._limits = (train_max_steps or max_steps, max_steps)  # of task 0, for training, and 1, for evaluation
        if self._env.single_action_space.shape is None:
            raise UserError(f"{task} has several robots, and only tasks with one are supported.")
        self._get_obs = self._env.get_obs
        if pixels:
            self._env.get_obs = lambda *args, **kwargs: {}  # step() and reset() would render every time
        self.fps = self._env.control_freq
        self.reset(0, 0)
        self.spec = Spec(
            tasks=[task, task],
            train=range(1),
            eval=range(1, 2),
            eval_episodes=100,
            shapes={key: np.shape(value) for key, value in self.observe().items()},
            action_shape=self._env.single_action_space.shape,
            chunk=chunk,
            expert=hasattr(self._env, "expert"),
        )

    @torch.inference_mode()
    def reset(self, task: int, seed: int) -> None:
        _renew_physics(self._env.scene)
        self._state, _ = self._env.reset(seed=seed)
        for body in self._env.scene.px.rigid_dynamic_components:
            if not body.kinematic:  # restart the count of still steps after which a body falls asleep
                body.put_to_sleep()
                body.wake_up()
        self._steps_left = self._limits[task]

    @torch.inference_mode()
    def step(self, action: np.ndarray) -> Outcome:
        self._state, reward, terminated, _, info = self._env.step(action)
        self._steps_left -= 1
        end = self._early_end if terminated else End.OPEN
        if end == End.OPEN and self._steps_left == 0:
            end = End.TRUNCATED
        return Outcome(float(reward), end, bool(info.get("success", False)))

    @torch.inference_mode()
    def observe(self) -> dict[str, np.ndarray | str]:
        if not self._pixels:
            return {"state": self._state[0].numpy()}
        raw = self._get_obs()
        if not raw["sensor_data"]:
            raise UserError("this task has no camera. Set env.pixels=false.")
        image = next(iter(raw["sensor_data"].values()))["rgb"][0].numpy()
        state = flatten_state_dict({"agent": raw["agent"], "extra": raw["extra"]}, use_torch=True)
        obs = {"image": np.zeros_like(image) if self._blank_images else image, "state": state[0].numpy()}
        if hasattr(self._env, "get_language_instruction"):
            obs["instruction"] = self._env.get_language_instruction()[0]
        return obs

    @torch.inference_mode()
    def render(self) -> np.ndarray | None:
        frames = self._env.render_rgb_array()
        return None if frames is None else frames[0].numpy().copy()

    @torch.inference_mode()
    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self._env.expert(rng)


@torch.inference_mode()
def _build(task: str, obs_mode: str, kwargs: Mapping[str, Any]) -> Any:
    if task not in REGISTERED_ENVS:
        raise UserError(f"env.id: ManiSkill has no task {task}. {suggest(task, REGISTERED_ENVS)}")
    # ManiSkill would ask on stdin before it downloads.
    if not all(map(assets.is_data_source_downloaded, assets.expand_data_group_into_individual_data_source_ids(task))):
        raise _missing_assets(task, task)
    try:
        sapien.render.RenderMaterial()  # tasks build materials even if they never render
    except RuntimeError as error:
        raise UserError(f"no usable Vulkan driver ({error}). Fetch a software one with `{vulkan.FETCH}`.") from None
    defaults = {"sim_backend": "cpu", "render_backend": "cpu", "human_render_camera_configs": dict(_VIDEO_CAMERA)}
    try:
        with redirect_stdout(io.StringIO()) as printed:
            return REGISTERED_ENVS[task].make(obs_mode=obs_mode, **{**defaults, **kwargs})
    except EOFError:  # a robot asked about its own assets, which the task does not list
        raise _missing_assets(task, re.findall(r"Robot (\S+) definition", printed.getvalue())[-1]) from None
    except (FileNotFoundError, ImportError) as error:
        raise UserError(f"{task} needs a file or a package that is not installed: {error}") from None
    except (TypeError, AssertionError, NotImplementedError, RuntimeError) as error:
        if not kwargs:
            raise
        raise UserError(f"{task} refused env.kwargs={dict(kwargs)}: {error}") from None


def _missing_assets(task: str, group: str) -> UserError:
    return UserError(
        f"{task} needs assets. Fetch them with `{sys.executable} -m mani_skill.utils.download_asset {group}`."
    )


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
    new = sapien.Scene([physics, old.render_system])
    for entity in entities:
        new.add_entity(entity)
    scene.sub_scenes[0], scene.px = new, physics
