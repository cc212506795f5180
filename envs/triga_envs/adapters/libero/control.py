"""One control step of LIBERO's Panda, as a single compiled call that frees the GIL.

It runs the 25 substeps of physics, each under robosuite's operational-space controller (`OSC_POSE`) with its default
gains. The arm is the model's first seven joints, and the fingers are the next two.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding
from numba import types

from triga_envs.render.opengl import mujoco

JOINTS = 7
FINGERS = slice(JOINTS, JOINTS + 2)
SUBSTEPS = 25
_SENSED_SUBSTEP = 23
"""robosuite reads its sensors after this substep, and so just before the last."""
_STIFFNESS, _POSTURE_STIFFNESS = 150.0, 10.0
_FINGER_SPEED = 0.01
"""How far the fingers' command, which runs from -1 to 1, moves in a substep."""
_NEARLY_SINGULAR = 1e-9
LANDING_STEPS = 5
"""The steps in which objects fall into place. They land flat, so the last bit decides which corners touch, and these
steps always use robosuite's layout of the Jacobian, and make its three solves: see `_integrate`."""
_ROUNDING = 1e-13
"""The solver's gradient is below this only where its answer is exact."""

# Calling by name, and not by address, lets numba keep the compiled code on disk.
binding.load_library_permanently(str(next(Path(mujoco.__file__).parent.glob("libmujoco.*"))))
_STAGE = types.void(types.uintp, types.uintp)
_mj_step1 = types.ExternalFunction("mj_step1", _STAGE)
_mj_fwdActuation = types.ExternalFunction("mj_fwdActuation", _STAGE)
_mj_fwdAcceleration = types.ExternalFunction("mj_fwdAcceleration", _STAGE)
_mj_fwdConstraint = types.ExternalFunction("mj_fwdConstraint", _STAGE)
_mj_checkAcc = types.ExternalFunction("mj_checkAcc", _STAGE)
_mj_Euler = types.ExternalFunction("mj_Euler", _STAGE)


class Physics(NamedTuple):
    """The addresses of a MuJoCo model and its data, and views of the arrays that the controller uses."""

    model: int
    data: int
    qpos: np.ndarray
    qvel: np.ndarray
    joint_axes: np.ndarray
    joint_anchors: np.ndarray
    grip_position: np.ndarray
    grip_rotation: np.ndarray
    sparse_mass: np.ndarray
    mass_rows: np.ndarray
    """Where each joint's row of `sparse_mass` begins. A row runs from the joint itself back to the arm's base."""
    bias: np.ndarray
    ctrl: np.ndarray
    ctrl_range: np.ndarray
    warm_start: np.ndarray
    solver_iterations: np.ndarray
    solver_gradients: np.ndarray

    @classmethod
    def of(cls, model: Any, data: Any, grip_site: int) -> "Physics":
        grip = data.site_xpos[grip_site], data.site_xmat[grip_site].reshape(3, 3)
        joints = data.qpos, data.qvel, data.xaxis, data.xanchor
        forces = data.qM, model.dof_Madr, data.qfrc_bias, data.ctrl, model.actuator_ctrlrange
        solver = data.qacc_warmstart, data.solver_niter, data.solver.gradient
        return cls(model._address, data._address, *joints, *grip, *forces, *solver)


class Arm(NamedTuple):
    """What the controller knows of the arm at one moment."""

    position: np.ndarray
    rotation: np.ndarray
    qpos: np.ndarray
    qvel: np.ndarray
    jacobian: np.ndarray
    """[6, joints]: the grip's linear velocity, and then its angular one."""
    mass: np.ndarray


class Command(NamedTuple):
    """One action, in the controller's units."""

    move: np.ndarray
    """Metres from where the grip is."""
    turns: bool
    """Without a turn, the grip keeps the goal orientation that it had."""
    turn: np.ndarray
    """A rotation matrix, from the orientation that the grip has."""
    closing: float
    """1 closes the fingers, -1 opens them, and 0 holds their command."""


@numba.njit(cache=True)
def read_arm(physics: Physics) -> Arm:
    position = physics.grip_position.copy()
    jacobian, mass = np.empty((6, JOINTS)), np.empty((JOINTS, JOINTS))
    for joint in range(JOINTS):
        axis, anchor = physics.joint_axes[joint], physics.joint_anchors[joint]
        for i in range(3):
            j, k = (i + 1) % 3, (i + 2) % 3
            jacobian[i, joint] = axis[j] * (position[k] - anchor[k]) - axis[k] * (position[j] - anchor[j])
            jacobian[3 + i, joint] = axis[i]
        for earlier in range(joint + 1):
            entry = physics.sparse_mass[physics.mass_rows[joint] + joint - earlier]
            mass[joint, earlier] = mass[earlier, joint] = entry
    qpos, qvel = physics.qpos[:JOINTS].copy(), physics.qvel[:JOINTS].copy()
    return Arm(position, physics.grip_rotation.copy(), qpos, qvel, jacobian, mass)


@numba.njit(cache=True)
def _inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a positive semi-definite matrix by elimination. If it is singular, take robosuite's pseudo-inverse."""
    size, inverse = len(matrix), matrix.copy()
    smallest_pivot = _NEARLY_SINGULAR * np.trace(matrix)
    for k in range(size):
        pivot = inverse[k, k]
        if pivot <= smallest_pivot:
            return np.ascontiguousarray(np.linalg.pinv(matrix))
        inverse[k, k] = 1.0
        for j in range(size):
            inverse[k, j] /= pivot
        for i in range(size):
            if i != k:
                factor, inverse[i, k] = inverse[i, k], 0.0
                for j in range(size):
                    inverse[i, j] -= factor * inverse[k, j]
    return inverse


@numba.njit(cache=True)
def torques(arm: Arm, goal_position: np.ndarray, goal_rotation: np.ndarray, rest_qpos: np.ndarray) -> np.ndarray:
    """Return the joint torques that pull the grip to its goal, and the spare joint to its rest, without gravity's."""
    error = np.zeros(6)
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        error[i] = goal_position[i] - arm.position[i]
        for column in range(3):
            now, goal = arm.rotation[:, column], goal_rotation[:, column]
            error[3 + i] += 0.5 * (now[j] * goal[k] - now[k] * goal[j])
    acceleration = _STIFFNESS * error - 2 * np.sqrt(_STIFFNESS) * (arm.jacobian @ arm.qvel)

    mobility = arm.jacobian @ _inverse(arm.mass) @ arm.jacobian.T
    force = _inverse(mobility[:3, :3].copy()) @ acceleration[:3]  # Position and orientation are uncoupled.
    moment = _inverse(mobility[3:, 3:].copy()) @ acceleration[3:]

    posture = _POSTURE_STIFFNESS * (rest_qpos - arm.qpos) - 2 * np.sqrt(_POSTURE_STIFFNESS) * arm.qvel
    felt_at_grip = _inverse(mobility) @ (arm.jacobian @ posture)
    return (np.concatenate((force, moment)) - felt_at_grip) @ arm.jacobian + arm.mass @ posture


@numba.njit(cache=True)
def _solve(physics: Physics, ctrl: np.ndarray) -> bool:
    """Find the accelerations under these controls. Return whether one Newton step gave the exact answer."""
    physics.ctrl[:] = ctrl
    _mj_fwdActuation(physics.model, physics.data)
    _mj_fwdAcceleration(physics.model, physics.data)
    _mj_fwdConstraint(physics.model, physics.data)
    return physics.solver_iterations[0] == 1 and physics.solver_gradients[0] < _ROUNDING


@numba.njit(cache=True)
def _integrate(physics: Physics, ctrl: np.ndarray, tries_once: bool) -> bool:
    """Finish a substep under new controls. Return whether the next is likely to be solved exactly at once.

    robosuite solves twice under the old controls, and then under the new ones, each time from the last answer. Mostly
    a single solve is exact, and so the same. Where the solver stops short, as contacts change, its answer depends on
    where it began, and so the three solves are made.
    """
    old_ctrl, warm_start = physics.ctrl.copy(), physics.warm_start.copy()
    is_exact = tries_once and _solve(physics, ctrl)
    if not is_exact:
        physics.warm_start[:] = warm_start
        is_exact = _solve(physics, old_ctrl)
        _mj_fwdConstraint(physics.model, physics.data)
        _solve(physics, ctrl)
    _mj_checkAcc(physics.model, physics.data)
    _mj_Euler(physics.model, physics.data)
    return is_exact


@numba.njit(cache=True, nogil=True)
def control_step(
    physics: Physics, command: Command, rest: Arm, number: int, goal_rotation: np.ndarray, fingers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run an episode's action of this `number`. The controller's `goal_rotation` and `fingers` change in place.

    Return what the sensors saw: the `qpos` from which the bodies were placed, and the fingers' own, a substep later.

    An episode's first substep acts on the arm as it was at `rest`, since robosuite's controller has not yet looked at
    the initial state.
    """
    goal_position, sensed_qpos, sensed_fingers = np.empty(3), np.empty(0), np.empty(0)
    ctrl, is_exact = np.empty(JOINTS + 2), True
    for substep in range(SUBSTEPS):
        _mj_step1(physics.model, physics.data)
        arm = rest if number == 0 and substep == 0 else read_arm(physics)
        if substep == 0:
            goal_position = arm.position + command.move
            if command.turns:
                goal_rotation[:] = command.turn @ arm.rotation

        wanted = torques(arm, goal_position, goal_rotation, rest.qpos)
        for joint in range(JOINTS):
            low, high = physics.ctrl_range[joint]
            ctrl[joint] = min(max(wanted[joint] + physics.bias[joint], low), high)
        for finger, direction in enumerate((-1.0, 1.0)):
            fingers[finger] = min(max(fingers[finger] + direction * _FINGER_SPEED * command.closing, -1.0), 1.0)
            low, high = physics.ctrl_range[JOINTS + finger]
            ctrl[JOINTS + finger] = 0.5 * (high + low) + 0.5 * (high - low) * fingers[finger]

        if substep == _SENSED_SUBSTEP:
            sensed_qpos = physics.qpos.copy()
        is_exact = _integrate(physics, ctrl, is_exact and number >= LANDING_STEPS)
        if substep == _SENSED_SUBSTEP:
            sensed_fingers = physics.qpos[JOINTS : JOINTS + 2].copy()
    return sensed_qpos, sensed_fingers
