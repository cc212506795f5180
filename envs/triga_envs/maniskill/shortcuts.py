"""Cheaper forms of the two conversions that take a fifth of a ManiSkill step on a CPU. Their results are the same."""

from typing import Any

import numpy as np
import sapien
import torch
from mani_skill.utils.structs import Articulation, Pose

stock_pose, stock_targets = Pose.create, Articulation.set_joint_drive_targets


def pose(given: Any, device: Any = None) -> Pose:
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], sapien.Pose):
        return Pose(torch.from_numpy(np.concatenate([given[0].p, given[0].q])[None]).to(device))
    return stock_pose(given, device)


def set_targets(robot: Articulation, targets: Any, joints: Any = None, joint_indices: Any = None) -> None:
    if robot.scene.gpu_sim_enabled or not isinstance(targets, torch.Tensor) or targets.ndim != 2:
        stock_targets(robot, targets, joints, joint_indices)
        return
    row = targets.numpy()[0]
    for at, joint in enumerate(joints):
        joint._objs[0].drive_target = row[at : at + 1]


def install() -> None:
    Pose.create, Articulation.set_joint_drive_targets = staticmethod(pose), set_targets
