"""A ManiSkill task to copy. Use it with env.plugin=examples/embodied/own_task.py env.id=TouchCube-v1"""

from typing import Any

import numpy as np
import sapien
import torch
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.sensors.camera import CameraConfig
from mani_skill.utils import sapien_utils
from mani_skill.utils.building import actors
from mani_skill.utils.registration import register_env
from mani_skill.utils.scene_builder.table import TableSceneBuilder
from mani_skill.utils.structs import Pose

HALF_SIZE = 0.02


@register_env("TouchCube-v1", max_episode_steps=20)
class TouchCube(BaseEnv):
    """A Panda brings its gripper to a cube on the table. Every tensor has a row for each environment."""

    def __init__(self, *args: Any, tolerance: float = 0.04, spread: float = 0.15, **kwargs: Any) -> None:
        """The cube lies up to `spread` metres from the table's centre, and is touched within `tolerance` metres."""
        self.tolerance, self.spread = tolerance, spread
        super().__init__(*args, robot_uids="panda", **kwargs)

    @property
    def _default_sensor_configs(self) -> list[CameraConfig]:
        """The policy's cameras, under env.pixels=true."""
        pose = sapien_utils.look_at(eye=[0.3, 0, 0.6], target=[-0.1, 0, 0.1])
        return [CameraConfig("base_camera", pose, width=64, height=64, fov=1.5)]

    @property
    def _default_human_render_camera_configs(self) -> CameraConfig:
        """The camera of the evaluations' videos."""
        pose = sapien_utils.look_at(eye=[0.6, 0.7, 0.6], target=[0, 0, 0.2])
        return CameraConfig("render_camera", pose, width=256, height=256, fov=1)

    def _load_agent(self, options: dict[str, Any]) -> None:
        super()._load_agent(options, sapien.Pose(p=[-0.615, 0, 0]))

    def _load_scene(self, options: dict[str, Any]) -> None:
        self.table = TableSceneBuilder(self)
        self.table.build()
        above_table = sapien.Pose(p=[0, 0, HALF_SIZE])
        self.cube = actors.build_cube(self.scene, HALF_SIZE, [1, 0, 0, 1], "cube", initial_pose=above_table)

    def _initialize_episode(self, env_idx: torch.Tensor, options: dict[str, Any]) -> None:
        """Draw with torch, a row for each of `env_idx`. Triga then takes each row from its episode's seed."""
        self.table.initialize(env_idx)
        positions = 2 * self.spread * torch.rand(len(env_idx), 3, device=self.device) - self.spread
        positions[:, 2] = HALF_SIZE
        self.cube.set_pose(Pose.create_from_pq(positions))

    def _to_cube(self) -> torch.Tensor:
        return self.cube.pose.p - self.agent.tcp.pose.p

    def evaluate(self) -> dict[str, torch.Tensor]:
        """Each number here is also logged, as `info/distance` is."""
        distance = self._to_cube().norm(dim=1)
        return {"success": distance < self.tolerance, "distance": distance}

    def _get_obs_extra(self, info: dict[str, Any]) -> dict[str, torch.Tensor]:
        """What `state` holds beside the robot's joints. A policy with cameras must find the cube itself."""
        return {"to_cube": self._to_cube()} if self.obs_mode_struct.use_state else {}

    def compute_normalized_dense_reward(self, obs: Any, action: torch.Tensor, info: dict[str, Any]) -> torch.Tensor:
        return 1 - torch.tanh(5 * self._to_cube().norm(dim=1))

    def get_language_instruction(self) -> list[str]:
        return ["touch the red cube"] * self.num_envs

    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Head for the cube, for `triga record --expert` and `warmup.episodes`. It is called for one environment.

        Return the action to imitate, and the one to run. The noise in that shows a policy how to recover.
        """
        if self.control_mode != "pd_ee_delta_pos":
            raise ValueError("the expert needs env.kwargs.control_mode=pd_ee_delta_pos")
        move = (10 * self._to_cube()[0].numpy()).clip(-1, 1)
        action = np.append(move, 1.0).astype(np.float32)  # The last number keeps the gripper open.
        return action, action + rng.normal(0, 0.1, action.shape).astype(np.float32)
