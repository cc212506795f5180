"""ReachNamedCube-v1: three coloured cubes, and an instruction that says which one to reach."""

from typing import Any

import numpy as np
import sapien
import torch
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.sensors.camera import CameraConfig
from mani_skill.utils.building import actors
from mani_skill.utils.registration import register_env
from mani_skill.utils.sapien_utils import look_at

from triga_envs.errors import UserError

COLOURS = {"red": (0.9, 0.05, 0.05, 1), "green": (0.05, 0.8, 0.05, 1), "blue": (0.05, 0.1, 0.9, 1)}
PHRASES = ("reach the {} cube", "touch the {} block", "move the gripper to the {} cube", "go to the {} one")
STEPS = 12
HALF_SIZE = 0.02  # m, as are all lengths here
HALF_AREA = (0.09, 0.15)
SPACING = 0.10
TOLERANCE = 0.04
BASE = sapien.Pose([-0.615, 0, 0])


@register_env("ReachNamedCube-v1", max_episode_steps=STEPS)
class ReachNamedCube(BaseEnv):
    """The quickstart's task, in which an arm must reach the cube that its instruction names.

    A Panda succeeds if, after 12 steps, its gripper is within 4 cm of the top of the named cube.

    With pixels it observes one 64 px camera, the instruction and its own gripper's position, and no cube's.
    `wrong_instruction` is a control: the instruction names another cube than the one that counts.
    """

    SUPPORTED_ROBOTS = ("panda",)

    def __init__(
        self,
        *args: Any,
        phrases: tuple[str, ...] = PHRASES,
        wrong_instruction: bool = False,
        expert_gain: float = 2.8,
        expert_noise: float = 0.2,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("sim_backend") == "physx_cuda":
            raise UserError("ReachNamedCube-v1 runs on the CPU back end only. Set env.physics=cpu.")
        self._phrases, self._wrong_instruction = phrases, wrong_instruction
        self._expert_gain, self._expert_noise = expert_gain, expert_noise
        super().__init__(*args, robot_uids="panda", control_mode="pd_ee_delta_pos", **kwargs)

    @property
    def _default_sensor_configs(self) -> list[CameraConfig]:
        return [CameraConfig("front", look_at([0.35, 0, 0.42], [0, 0, 0]), 64, 64, fov=0.85, near=0.01, far=10)]

    @property
    def _default_human_render_camera_configs(self) -> CameraConfig:
        return CameraConfig("video", look_at([0.5, 0.3, 0.4], [-0.05, 0, 0.1]), 256, 256, fov=0.85, near=0.01, far=10)

    def _load_agent(self, options: dict) -> None:
        super()._load_agent(options, BASE)

    def _load_scene(self, options: dict) -> None:
        below = sapien.Pose([0, 0, -0.05])
        actors.build_box(self.scene, [1, 1, 0.05], (0.4, 0.36, 0.32, 1), "table", "static", initial_pose=below)
        self._cubes = [
            actors.build_cube(self.scene, HALF_SIZE, colour, name, initial_pose=sapien.Pose([0, index, HALF_SIZE]))
            for index, (name, colour) in enumerate(COLOURS.items())
        ]
        # The policy's camera looks past the upper arm, whose meshes would still take half of a frame's time.
        self._upper_arm = [
            link._objs[0].entity.find_component_by_type(sapien.render.RenderBodyComponent)
            for link in self.agent.robot.links[:6]
        ]
        self._show_upper_arm(False)

    def _show_upper_arm(self, shown: bool) -> None:
        for body in filter(None, self._upper_arm):  # there are none without a renderer
            body.visibility = float(shown)

    def render_rgb_array(self, camera_name: str | None = None) -> torch.Tensor:
        self._show_upper_arm(True)
        frames = super().render_rgb_array(camera_name)
        self._show_upper_arm(False)
        return frames

    def _initialize_episode(self, env_idx: torch.Tensor, options: dict) -> None:
        rng = self._episode_rng
        qpos = self.agent.keyframes["rest"].qpos.copy()
        qpos[:7] += rng.normal(0, 0.02, 7)
        self.agent.reset(qpos)
        while True:
            places = rng.uniform(-1, 1, (len(COLOURS), 2)) * HALF_AREA
            if np.linalg.norm(places - np.roll(places, 1, axis=0), axis=1).min() >= SPACING:
                break
        for cube, (x, y) in zip(self._cubes, places, strict=True):
            cube.set_pose(sapien.Pose([x, y, HALF_SIZE]))
        target, other, _ = rng.permutation(len(COLOURS))
        self._target = self._cubes[target]
        named = self._cubes[other if self._wrong_instruction else target]
        self._instruction = self._phrases[rng.randint(len(self._phrases))].format(named.name)

    def get_language_instruction(self) -> list[str]:
        return [self._instruction]

    def _to_target(self) -> torch.Tensor:
        return self._target.pose.p + torch.tensor([0, 0, HALF_SIZE]) - self.agent.tcp.pose.p

    def evaluate(self) -> dict[str, torch.Tensor]:
        distance = self._to_target().norm(dim=1)
        over, near = self.elapsed_steps >= STEPS, distance < TOLERANCE
        return {"success": over & near, "fail": over & ~near, "distance": distance}

    def _get_obs_agent(self) -> dict[str, torch.Tensor]:
        return {"gripper": self.agent.tcp.pose.p}

    def _get_obs_extra(self, info: dict) -> dict[str, torch.Tensor]:
        return {"to_target": self._to_target()} if self.obs_mode_struct.use_state else {}

    def compute_dense_reward(self, obs: Any, action: torch.Tensor, info: dict) -> torch.Tensor:
        # Paid at every step, distance would teach a policy to rush and overshoot.
        return -10 * info["distance"] * (self.elapsed_steps % 4 == 0)

    compute_normalized_dense_reward = compute_dense_reward

    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Act as a demonstrator that heads straight for the cube with an unsteady hand, and often too slowly."""
        action = np.append(self._expert_gain * self._to_target()[0].numpy(), 0).clip(-1, 1).astype(np.float32)
        return action, (action + rng.normal(0, self._expert_noise, action.shape)).astype(np.float32)
