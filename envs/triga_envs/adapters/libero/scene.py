"""LIBERO's robosuite environments, built to share their compiled scenes and to draw nothing themselves."""

import io
import os
import sys
import tempfile
import weakref
from contextlib import redirect_stdout
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from triga_envs import machine
from triga_envs.adapters.libero.tasks import Task
from triga_envs.errors import UserError
from triga_envs.render import opengl
from triga_envs.render.opengl import mujoco

opengl.connect()
os.environ.pop("MUJOCO_EGL_DEVICE_ID", None)  # robosuite insists that it is one of CUDA's numbers
# Without this module, robosuite warns and opens /tmp/robosuite.log, which may be another user's.
sys.modules.setdefault("robosuite.macros_private", ModuleType("macros_private"))
with tempfile.TemporaryDirectory() as _settings, redirect_stdout(io.StringIO()):
    os.environ["LIBERO_CONFIG_PATH"] = _settings  # in place of ~/.libero
    try:
        import robosuite
        from libero.libero.envs import TASK_MAPPING, bddl_utils
        from robosuite.utils.binding_utils import MjSim
        from robosuite.utils.errors import RandomizationError
        from robosuite.utils.observables import Observable, sensor
    except ImportError as error:
        fix = (
            "`sudo apt install libgl1 libglib2.0-0`"
            if ".so" in str(error)
            else "`bash requirements/install.sh embodied`"
        )
        raise UserError(f"LIBERO cannot be imported: {error}. Run {fix}.") from None

__all__ = ["Observable", "RandomizationError", "SharedScene", "build", "sensor"]

_LAYOUT_ARRAYS = ("body_pos", "body_quat", "site_rgba")
"""All that an episode changes in a model: where the furniture stands, and whether a stove glows."""


class SharedScene:
    """A compiled scene, which takes seconds and about a gigabyte. Slots whose tasks have the same scene share it."""

    def __init__(self, xml: str, side: int) -> None:
        self.model = mujoco.MjModel.from_xml_string(xml)
        self.initial_layout = self.layout()
        self.frame_renderer = opengl.FrameRenderer(self.model, side)
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()

    def layout(self) -> list[np.ndarray]:
        return [getattr(self.model, name).copy() for name in _LAYOUT_ARRAYS]

    def set_layout(self, layout: list[np.ndarray]) -> None:
        for name, values in zip(_LAYOUT_ARRAYS, layout, strict=True):
            getattr(self.model, name)[:] = values


_shared_scenes: dict[tuple[str, int], SharedScene] = {}


def _shared_scene(xml: str, side: int) -> SharedScene:
    if (xml, side) not in _shared_scenes:
        for unused in [key for key, shared_scene in _shared_scenes.items() if not shared_scene.users]:
            del _shared_scenes[unused]
        machine.return_freed_memory()
        _shared_scenes[xml, side] = SharedScene(xml, side)
        machine.return_freed_memory()
    return _shared_scenes[xml, side]


class _Physics(MjSim):
    """robosuite finds positions and contacts three times in each substep. This finds them once, to the same bits."""

    stepping = placed = False

    def reset(self) -> None:
        super().reset()
        super().forward()  # as after compiling: the solver's next start depends on it

    def forward(self) -> None:
        known = mujoco.mjtStage.mjSTAGE_VEL if self.placed else mujoco.mjtStage.mjSTAGE_NONE
        mujoco.mj_forwardSkip(self.model._model, self.data._data, known, 0)
        self.placed = self.stepping

    def step(self, with_udd: bool = True) -> None:
        (mujoco.mj_step2 if self.placed else mujoco.mj_step)(self.model._model, self.data._data)
        self.placed = False


@cache
def _on_shared_scene(problem: type) -> type:
    def initialize(env: Any, xml_string: None = None) -> None:
        env.shared_scene = _shared_scene(env.model.get_xml(), env.camera_heights[0])
        env.shared_scene.set_layout(env.shared_scene.initial_layout)
        env.sim = _Physics(env.shared_scene.model)
        env.sim.forward()
        env.initialize_time(env.control_freq)

    return type(problem.__name__, (problem,), {"_initialize_sim": initialize})


def build(task: Task, side: int) -> Any:
    """Build a task's scene as LIBERO's `OffScreenRenderEnv` does, but without its cameras or its rebuilding at each
    reset.
    """
    problem = TASK_MAPPING[bddl_utils.get_problem_info(str(task.definition))["problem_name"]]
    for seed in range(100):
        np.random.seed(seed)  # building places the objects, which can fail
        try:
            with redirect_stdout(io.StringIO()):
                return _on_shared_scene(problem)(
                    str(task.definition),
                    robots=["Panda"],
                    controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
                    initialization_noise=None,
                    use_camera_obs=False,
                    has_offscreen_renderer=False,
                    camera_heights=side,
                    hard_reset=False,
                    ignore_done=True,
                )
        except RandomizationError:
            continue
    raise RuntimeError(f"the objects of {task.name} could not be placed.")
