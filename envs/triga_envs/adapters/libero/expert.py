"""A scripted pick and place. It reads the simulator's state and remembers nothing, so it can also label for DAgger."""

import itertools
import weakref
from functools import partial
from typing import NamedTuple

import numpy as np

from triga_envs.adapters.libero.scene import Scene, State
from triga_envs.adapters.libero.tasks import LiberoTask
from triga_envs.render.opengl import mujoco

_SUITES = ("libero_object", "libero_spatial")
_IN_A_DRAWER = "in_the_top_drawer"
"""The words in the name of the one task of those suites whose item the hand cannot reach from above."""

_GAIN = 15.0
"""The action for each metre between the grip and where it should be."""
_WIDEST = 0.075
"""The fingers go around an object up to this wide, in metres. A wider one, such as a bowl, is taken by its rim."""
_WIDEST_UNTURNED = 0.055
"""The hand turns a quarter for a wider object than this, if that is thinner the other way."""
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
_DOWN = np.array([0.0, 0.0, -1.0])
OPEN, CLOSE = -1.0, 1.0


class _Job(NamedTuple):
    """The ids of the collision geoms that matter to a task."""

    item: np.ndarray
    destination: np.ndarray
    pads: np.ndarray
    drops: bool
    """Whether the item is dropped into the destination, and not set down on it."""


class _Box(NamedTuple):
    """The bounds of some geoms along the world's axes."""

    low: np.ndarray
    high: np.ndarray

    @property
    def centre(self) -> np.ndarray:
        return (self.low + self.high) / 2


_jobs: weakref.WeakKeyDictionary[Scene, _Job | None] = weakref.WeakKeyDictionary()


def solves(task: LiberoTask, own_scene: Scene | None) -> bool:
    """Return whether the expert is known to solve a benchmark's task, or can attempt one of the user's own."""
    if own_scene:
        return _job(own_scene) is not None
    return task.suite in _SUITES and _IN_A_DRAWER not in task.stem


def _job(scene: Scene) -> _Job | None:
    """Read the goal. Return None unless it is to put one movable object in or on another."""
    if scene in _jobs:
        return _jobs[scene]
    env, (goal, *others) = scene.env, scene.env.parsed_problem["goal_state"]
    _jobs[scene] = None
    if goal[0] in ("in", "on") and not others:
        region = env.object_sites_dict.get(goal[2])
        item, destination = (
            env.objects_dict.get(name) for name in (goal[1], region.parent_name if region else goal[2])
        )
        if item and destination:
            grip = env.robots[0].gripper.important_geoms
            pads = grip["left_fingerpad"] + grip["right_fingerpad"]
            ids = partial(_geom_ids, scene)
            _jobs[scene] = _Job(ids(item.contact_geoms), ids(destination.contact_geoms), ids(pads), goal[0] == "in")
    return _jobs[scene]


def _geom_ids(scene: Scene, names: list[str]) -> np.ndarray:
    return np.array([scene.model.geom(name).id for name in names])


def action(scene: Scene, state: State) -> np.ndarray:
    job = _job(scene)
    assert job
    scene.pose(state.qpos, state.layout)
    mujoco.mj_collision(scene.model, scene.data)
    hand = scene.data.site_xpos[scene.grip_site]
    finger_axis, _, pointing = scene.data.site_xmat[scene.grip_site].reshape(3, 3).T
    item, destination = _bounds(scene, job.item), _bounds(scene, job.destination)

    grip, grip_axis = _grip(item)
    turn = np.arctan(np.cross(finger_axis, grip_axis)[2] / (finger_axis @ grip_axis + 1e-9))
    if _is_held(scene, job):
        target, fingers = _carry(job, hand, item, destination)
        turn = 0.0
    elif job.drops and np.linalg.norm((destination.centre - item.centre)[:2]) < 0.04:
        target, fingers = hand, OPEN
    else:
        target, fingers = _reach(hand, grip, item, is_turned=abs(turn) < 0.15)
    level = 2 * np.cross(pointing, _DOWN)[:2]
    move = _GAIN * (target - hand)
    return np.clip([*move / max(1, np.abs(move).max()), *level, turn, fingers], -1, 1)


def _bounds(scene: Scene, geoms: np.ndarray) -> _Box:
    centres, half_sides = np.split(scene.model.geom_aabb[geoms, None], 2, axis=2)
    rotations = scene.data.geom_xmat[geoms].reshape(-1, 3, 3)
    corners = scene.data.geom_xpos[geoms, None] + (centres + _CORNERS * half_sides) @ rotations.transpose(0, 2, 1)
    return _Box(corners.min((0, 1)), corners.max((0, 1)))


def _is_held(scene: Scene, job: _Job) -> bool:
    pairs = scene.data.contact.geom
    touching_item = pairs[np.isin(pairs, job.item).any(1)]
    return bool(np.isin(job.pads, touching_item).all())


def _grip(item: _Box) -> tuple[np.ndarray, np.ndarray]:
    """Return where the grip should be to take the item, and the direction in which the fingers should close."""
    length, width, _ = item.high - item.low
    x_axis, y_axis, _ = np.eye(3)
    if min(length, width) > _WIDEST:
        return np.array([*item.centre[:2], item.high[2] - 0.02]) - x_axis * (width / 2 - 0.01), -x_axis
    height = max(item.high[2] - 0.03, item.low[2] + 0.008)
    if width > _WIDEST_UNTURNED and length < 0.9 * width:
        return np.array([*item.centre[:2], height]), x_axis
    near_end = item.low[0] + 0.022  # which keeps the hand clear of what stands behind a long, flat item
    return np.array([near_end if length > 1.5 * width else item.centre[0], item.centre[1], height]), y_axis


def _reach(hand: np.ndarray, grip: np.ndarray, item: _Box, *, is_turned: bool) -> tuple[np.ndarray, float]:
    """Come down on the item inside a funnel, and close the fingers at its bottom."""
    offset = np.linalg.norm((grip - hand)[:2])
    if offset > 0.012 or not is_turned:
        return np.array([*grip[:2], item.high[2] + 0.03 + min(offset, 0.05)]), OPEN
    return grip, CLOSE if hand[2] - grip[2] < 0.008 else OPEN


def _carry(job: _Job, hand: np.ndarray, item: _Box, destination: _Box) -> tuple[np.ndarray, float]:
    """Lift the item clear, take it over the destination, and there drop it or lower it."""
    across = (destination.centre - item.centre)[:2]
    distance = np.linalg.norm(across)
    if job.drops and distance < 0.025:
        return hand, OPEN
    if distance < 0.015:
        return hand + np.array([*across, destination.high[2] - 0.03 - item.low[2]]), CLOSE
    clear = destination.high[2] + (0.07 if job.drops else min(0.12, 0.02 + distance))
    rise = clear - item.low[2]
    if not job.drops and distance > 0.1:
        rise = max(rise, 0.01)
    return hand + np.array([*across * (rise < 0.06), rise]), CLOSE
