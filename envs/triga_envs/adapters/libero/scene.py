"""A task's scene, which all the slots of a process share. An episode is only a `State`, so a slot can take any task."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from triga_envs.adapters.libero import control, library
from triga_envs.adapters.libero.painter import Painter
from triga_envs.adapters.libero.tasks import LiberoTask
from triga_envs.errors import UserError
from triga_envs.render import opengl
from triga_envs.render.opengl import mujoco

_SCENES_KEPT = 32
"""How many scenes a process keeps that no slot is on."""
_LARGEST_MOVE, _LARGEST_TURN = 0.05, 0.5
"""What an action of 1 asks of the grip, in metres and in radians."""
_MOST_DENSE_DOFS = 30
"""A scene with no more degrees of freedom gains little from a sparse Jacobian, and keeps stock LIBERO's dense one.
With a sparse one, rounding moves libero_90/89 by 2e-8 within 30 steps."""
_JOINT_NOISE = 0.02
"""The standard deviation of the arm's joints around their rest, in radians, as in the benchmark's initial states."""

Layout = list[np.ndarray]
"""The model's `library.LAYOUT_ARRAYS`."""


class Draw(NamedTuple):
    """What decides where a reset puts things."""

    random_state: Any
    """NumPy's global state, which LIBERO draws from."""
    resets: int = 0
    """How many resets a script has made before. Each makes the next draw more numbers."""


class Sensed(NamedTuple):
    """The scene at the instant within a step when robosuite reads its sensors: see `control.control_step`."""

    qpos: np.ndarray
    fingers: np.ndarray
    layout: Layout


@dataclass
class State:
    """All that an episode's future depends on."""

    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    warm_start: np.ndarray
    layout: Layout
    goal_rotation: np.ndarray
    finger_command: np.ndarray
    sensed: Sensed
    steps: int = 0


class Scene:
    """A LIBERO task's MuJoCo scene, which all the slots of a process share.

    `model` and `data` hold whichever `State` was last stepped or posed.
    """

    def __init__(self, task: LiberoTask, side: int, coarse: bool) -> None:
        self.task, self._side, self._coarse = task, side, coarse
        self.env = env = library.build(task)
        self.model, self.data = env.sim.model._model, env.sim.data._data
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR  # Nothing reads the wrist's forces.
        self.grip_site = env.robots[0].eef_site_id
        self._hand = self.model.body(env.robots[0].robot_model.eef_name).id
        self._physics = control.Physics.of(self.model, self.data, self.grip_site)
        mujoco.mj_step1(self.model, self.data)
        self._rest = control.read_arm(self._physics)
        self._samplers = list(env.object_property_initializers)
        self._trial_draws: dict[int, list[Draw]] = {}
        self._cameras: dict[str, opengl.Camera] = {}

    def trial_draw(self, script_seed: int, trial: int) -> Draw:
        """Return the draw from which a published script would place this trial's furniture.

        The initial states leave out the furniture, so in a script its place depends on the resets before.
        """
        draws = self._trial_draws.setdefault(script_seed, [Draw(np.random.RandomState(script_seed).get_state())])
        while len(draws) <= trial:
            draws.append(self._place(draws[-1]))
        return draws[trial]

    def benchmark_start(self, draw: Draw, trial: int) -> State:
        """Return one of the benchmark's initial states, with the furniture where `draw` puts it."""
        self._place(draw)
        recorded = self._initial_states[trial % len(self._initial_states)]
        _, qpos, qvel = np.split(recorded, [1, 1 + self.model.nq])
        return self._start(qpos.copy(), qvel.copy())

    def drawn_start(self, draw: Draw) -> State:
        """Return a new initial state, drawn as the benchmark's were: from the task's regions, with a noisy arm."""
        self._place(draw)
        qpos = self.data.qpos.copy()
        qpos[: control.JOINTS] += np.random.normal(0, _JOINT_NOISE, control.JOINTS)
        return self._start(qpos, np.zeros(self.model.nv))

    def step(self, state: State, action: np.ndarray) -> bool:
        """Move the state on by one action, and return whether the task's goal then holds."""
        arm_action = np.clip(action[:6].astype(np.float64), -1, 1)
        move, turn = _LARGEST_MOVE * arm_action[:3], _LARGEST_TURN * arm_action[3:]
        command = control.Command(move, bool(turn.any()), library.rotation_of(turn), float(np.sign(action[6])))

        data, jacobian = self.data, mujoco.mjtJacobian
        is_sparse = state.steps >= control.LANDING_STEPS and self.model.nv > _MOST_DENSE_DOFS
        self.model.opt.jacobian = jacobian.mjJAC_SPARSE if is_sparse else jacobian.mjJAC_AUTO
        self._set_layout(state.layout)
        data.qpos, data.qvel, data.ctrl, data.qacc_warmstart = state.qpos, state.qvel, state.ctrl, state.warm_start
        memory = state.goal_rotation, state.finger_command
        sensed_qpos, fingers = control.control_step(self._physics, command, self._rest, state.steps, *memory)
        state.qpos, state.qvel = data.qpos.copy(), data.qvel.copy()
        state.ctrl, state.warm_start = data.ctrl.copy(), data.qacc_warmstart.copy()
        state.sensed, state.steps = Sensed(sensed_qpos, fingers, state.layout), state.steps + 1

        success = bool(self.env._check_success())
        state.layout = self._layout_after_task_logic()
        return success

    def pose(self, qpos: np.ndarray, layout: Layout) -> None:
        """Place the bodies, lights and cameras."""
        self._set_layout(layout)
        self.data.qpos = qpos
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_comPos(self.model, self.data)
        mujoco.mj_camlight(self.model, self.data)

    def grip_pose(self, sensed: Sensed) -> tuple[np.ndarray, np.ndarray]:
        """Return the grip's position, and the hand's quaternion as (x, y, z, w)."""
        self.pose(sensed.qpos, sensed.layout)
        return self.data.site_xpos[self.grip_site].copy(), np.roll(self.data.xquat[self._hand], -1)

    def frame(self, sensed: Sensed, camera: str) -> np.ndarray:
        if camera not in self._cameras:
            self._cameras[camera] = opengl.Camera(self.model, camera)
            self._cameras[camera].options.geomgroup[:2] = 0, 1  # the visual meshes, and not the collision ones
        self.pose(sensed.qpos, sensed.layout)
        self._cameras[camera].aim(self.model, self.data)
        return self._painter.paint(self._cameras[camera].scene, self._side)

    @cached_property
    def _painter(self) -> Painter:
        return Painter(self.env.split_model, self._side, coarse=self._coarse)

    @cached_property
    def _initial_states(self) -> np.ndarray:
        return self.task.initial_states()

    def _place(self, draw: Draw) -> Draw:
        """Reset the scene as LIBERO does, but without compiling it again. Return the draw that a script has next."""
        env = self.env
        np.random.set_state(draw.random_state)
        for resets in range(draw.resets + 1, draw.resets + 1 + library.PLACING_ATTEMPTS):
            self._set_layout(env.layout_as_built)
            env.object_property_initializers = self._samplers * (1 + resets)  # each rebuilding adds them again
            try:
                with library.without_contacts(self.model):
                    env.reset()
            except library.RandomizationError:
                continue
            return Draw(np.random.get_state(), resets)
        raise UserError(f"env.id: the objects of {self.task.name} do not fit in their regions.")

    def _start(self, qpos: np.ndarray, qvel: np.ndarray) -> State:
        self.data.qpos = qpos
        layout = self._layout_after_task_logic()
        sensed = Sensed(qpos, qpos[control.FINGERS], layout)
        ctrl, warm_start = np.zeros(self.model.nu), np.zeros(self.model.nv)
        return State(qpos, qvel, ctrl, warm_start, layout, self._rest.rotation.copy(), np.zeros(2), sensed)

    def _layout_after_task_logic(self) -> Layout:
        """Let the task light or put out its stoves."""
        self.env._post_process()
        return [getattr(self.model, name).copy() for name in library.LAYOUT_ARRAYS]

    def _set_layout(self, layout: Layout) -> None:
        for name, values in zip(library.LAYOUT_ARRAYS, layout, strict=True):
            getattr(self.model, name)[:] = values


shared = lru_cache(_SCENES_KEPT)(Scene)
"""Returns the process's one scene for these arguments."""
