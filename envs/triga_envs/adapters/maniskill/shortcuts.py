"""Cheaper forms of the two conversions that cost a ManiSkill step most on a CPU. Their results are the same."""

from typing import Any

import numpy as np
import sapien
import torch
from mani_skill.utils.structs import Articulation, Pose

stock_pose, stock_targets = Pose.create, Articulation.set_joint_drive_targets


def create_pose(pose: Any, device: Any = None) -> Pose:
    if isinstance(pose, list) and len(pose) == 1 and isinstance(pose[0], sapien.Pose):
        return Pose(torch.from_numpy(np.concatenate([pose[0].p, pose[0].q])[None]).to(device))
    return stock_pose(pose, device)


def set_targets(robot: Articulation, targets: Any, joints: Any = None, joint_indices: Any = None) -> None:
    if robot.scene.gpu_sim_enabled or not isinstance(targets, torch.Tensor) or targets.shape != (1, len(joints)):
        stock_targets(robot, targets, joints, joint_indices)
        return
    row = targets.numpy()[0]
    for at, joint in enumerate(joints):
        joint._objs[0].drive_target = row[at : at + 1]


def install() -> None:
    Pose.create, Articulation.set_joint_drive_targets = staticmethod(create_pose), set_targets
