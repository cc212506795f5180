"""MetaWorld's episodes, each as a newly built environment would run it."""

import re
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from triga_envs.adapters.cameras import observation_keys
from triga_envs.adapters.metaworld.instructions import INSTRUCTIONS
from triga_envs.errors import UserError, suggest
from triga_envs.protocol import End
from triga_envs.render import opengl
from triga_envs.render.opengl import mujoco
from triga_envs.simulator import Outcome, Simulator, versions

# isort: split
from metaworld import env_dict
from metaworld.policies import ENV_POLICY_MAP

from triga_envs.adapters.metaworld.sparse import unshaped

_VIDEO_SIDE = 256
_MOVED = ("body_pos", "body_quat", "site_pos", "geom_pos")
_GRIPPER = ["gripper_x", "gripper_y", "gripper_z", "gripper_opening"]
_POSE = ["x", "y", "z", "quaternion_0", "quaternion_1", "quaternion_2", "quaternion_3"]
_SCENE = [*_GRIPPER, *(f"object{number}_{part}" for number in (1, 2) for part in _POSE)]
_STATE = [*_SCENE, *(f"previous_{name}" for name in _SCENE), "goal_x", "goal_y", "goal_z"]
_SPARES = 10
"""Environments that a process keeps for when their task comes round again. Each takes 20 MB, and 0.3 s to build."""


class _TaskEnv:
    """One task's environment, and what it takes to make it as new."""

    def __init__(self, task: str, sparse: bool) -> None:
        self.task, self.sparse = task, sparse
        task_class = env_dict.ALL_V3_ENVIRONMENTS[task]
        env = self.env = (unshaped(task, task_class) if sparse else task_class)()
        env._set_task_called, env._partially_observable = True, False
        del env.sawyer_observation_space  # cached, with the goal hidden
        env.max_path_length = np.inf  # the time limit is the host's
        self._attributes = _copied(vars(env))
        self._model = {name: getattr(env.model, name).copy() for name in _MOVED}

    def reset(self, seed: int) -> np.ndarray:
        """Lay out the task for a seed.

        MetaWorld ignores the seed of `reset`. It lays out the table twice, and both must draw alike.
        """
        env = self.env
        vars(env).clear()
        vars(env).update(_copied(self._attributes), _freeze_rand_vec=False, seeded_rand_vec=True)
        for name, values in self._model.items():
            getattr(env.model, name)[:] = values
        mujoco.mj_resetData(env.model, env.data)
        mujoco.mj_forward(env.model, env.data)

        def lay_out() -> np.ndarray:
            env.np_random = np.random.default_rng(seed)
            return type(env).reset_model(env)

        env.reset_model = lay_out
        state, _ = env.reset()
        del env.reset_model  # which would keep it alive
        return state


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy attributes, each with arrays of its own. Views into the simulation stay views."""
    return {
        name: _copied(value) if type(value) is dict else value.copy() if _owns(value) else value
        for name, value in attributes.items()
    }


def _owns(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.base is None


_spares: list[_TaskEnv] = []
_frame_renderers: weakref.WeakValueDictionary[tuple, opengl.FrameRenderer] = weakref.WeakValueDictionary()


class MetaWorld(Simulator):
    """The simulator of MetaWorld's tasks.

    It observes MetaWorld's `state`, and if there are several tasks, which of all 50 this is. With `pixels`: an upright
    `image`, the `instruction`, and a `state` of the gripper alone.
    """

    replay_safe = True
    action_shape = (4,)
    action_names = ("move_x", "move_y", "move_z", "close_gripper")
    saturation_limits = ((-1.0, 1.0),) * 4
    steps_a_second, steps_a_frame = 80, 4

    def __init__(
        self,
        selection: str,
        *,
        pixels: bool = False,
        image_size: int = 128,
        camera: str = "corner4",
        extra_cameras: Sequence[str] = (),
        effects: bool = False,
        settle_steps: int = 0,
        trials: int = 50,
        one_hot: bool | None = None,
        sparse: bool = False,
        expert_noise: float = 0.0,
    ) -> None:
        self.tasks, self.trials = select(selection), trials
        self._pixels, self._side, self._effects = pixels, image_size, effects
        self._views = dict(zip(observation_keys(1 + len(extra_cameras)), (camera, *extra_cameras), strict=True))
        self._settle_steps, self._sparse, self._expert_noise = settle_steps, sparse, expert_noise
        one_hot = len(self.tasks) > 1 if one_hot is None else one_hot
        self._known = np.array(list(env_dict.MT50_V3) if one_hot else [], dtype=str)
        self.state_names = _GRIPPER if pixels else [*_STATE, *(f"task_is_{task}" for task in self._known)]
        self._task_env: _TaskEnv | None = None
        renderer = {"renderer": opengl.connect().name} if pixels else {}
        self.about = {**versions("metaworld", "mujoco"), **renderer}

    def time_limit(self, task: int) -> int:
        return 500

    def reset(self, task: int, seed: int) -> None:
        name = self.tasks[task]
        if self._task_env is None or self._task_env.task != name:
            self._switch(name)
        assert self._task_env
        self._env, self._state = self._task_env.env, self._task_env.reset(seed)
        self._which = self._known == name
        self.instruction = INSTRUCTIONS.get(name, name)
        for _ in range(self._settle_steps):
            self.step(np.zeros(4, dtype=np.float32))

    def step(self, action: np.ndarray) -> Outcome:
        self._state, reward, _, _, info = self._env.step(action)
        success = bool(info["success"])
        self.step_info = {"success": info["success"]} if self._sparse else info
        return Outcome(float(success if self._sparse else reward), End.TERMINATED if success else End.OPEN, success)

    def observe(self) -> dict[str, Any]:
        if not self._pixels:
            return {"state": np.concatenate([self._state, self._which], dtype=np.float32)}
        state = self._state[:4].astype(np.float32)
        frames = {key: self._frame(view, self._side) for key, view in self._views.items()}
        return {**frames, "state": state, "instruction": self.instruction}

    def render(self) -> np.ndarray:
        return self._frame(self._views["image"], _VIDEO_SIDE)

    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        assert self._task_env
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that its actions will be clipped
            action = ENV_POLICY_MAP[self._task_env.task]().get_action(self._state.copy())
        label = action.clip(-1, 1)
        if not self._expert_noise:
            return label, action
        return label, (label + rng.normal(0, self._expert_noise, label.shape)).astype(label.dtype)

    def _switch(self, task: str) -> None:
        spare = next((each for each in _spares if (each.task, each.sparse) == (task, self._sparse)), None)
        _spares[:] = [task_env for task_env in (*_spares, self._task_env) if task_env and task_env is not spare][
            -_SPARES:
        ]
        self._task_env = spare or _TaskEnv(task, self._sparse)
        self._cameras: dict[str, opengl.Camera] = {}
        model = self._task_env.env.model
        known = [model.camera(index).name for index in range(model.ncam)]
        for key, view in self._views.items():
            if view not in known:
                setting = "env.camera" if key == "image" else "env.extra_cameras"
                raise UserError(f"{setting}: MetaWorld has no camera {view}. {suggest(view, known)}")

    def _frame(self, view: str, side: int) -> np.ndarray:
        if not self._cameras:
            self._set_up_cameras()
        camera = self._cameras[view]
        camera.aim(self._env.model, self._env.data)
        frame = self._frame_renderer.paint(camera.scene, side)
        return frame[:, ::-1] if view.startswith("corner") else frame[::-1]  # the corner ones hang upside down

    def _set_up_cameras(self) -> None:
        assert self._task_env
        model, largest = self._env.model, max(self._side, _VIDEO_SIDE)
        if not self._effects:
            model.vis.quality.shadowsize = model.vis.quality.offsamples = 0
        key = (self._task_env.task, largest, self._effects)
        self._frame_renderer = _frame_renderers[key] = _frame_renderers.get(key) or opengl.FrameRenderer(model, largest)
        self._cameras = {view: opengl.Camera(model, view) for view in self._views.values()}
        for camera in self._cameras.values():
            for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
                camera.scene.flags[flag] = self._effects


def select(selection: str) -> list[str]:
    sets = {"mt10": env_dict.MT10_V3, "mt25": env_dict.MT25_V3, "mt50": env_dict.MT50_V3}
    sets |= {f"ml45-{split}": tasks for split, tasks in env_dict.ML45_V3.items()}
    chosen: list[str] = []
    for part in re.split(r"[+,]", selection):
        stem = re.sub(r"-v3$", "", part.strip().lower().replace("_", "-"))
        if stem not in sets and f"{stem}-v3" not in env_dict.ALL_V3_ENVIRONMENTS:
            known = [*env_dict.ALL_V3_ENVIRONMENTS, *map(str.upper, sets)]
            raise UserError(f"env.id: MetaWorld has no task {part}. {suggest(part, known)}")
        chosen += sets.get(stem, [f"{stem}-v3"])
    return list(dict.fromkeys(chosen))
