"""LIBERO and robosuite, imported without their questions, log files and printing, and building a task's environment."""

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from triga_envs.adapters.libero import models
from triga_envs.adapters.libero.tasks import LiberoTask
from triga_envs.errors import UserError, first_line, suggest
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
        from robosuite.utils import transform_utils
        from robosuite.utils.binding_utils import MjSim
        from robosuite.utils.errors import RandomizationError
    except ImportError as error:
        fix = (
            "`sudo apt install libgl1 libglib2.0-0`"
            if ".so" in str(error)
            else "`bash requirements/install.sh embodied`"
        )
        raise UserError(f"LIBERO cannot be imported: {error}. Run {fix}.") from None

__all__ = ["RandomizationError", "build", "rotation_of", "without_contacts"]

PLACING_ATTEMPTS = 100
LAYOUT_ARRAYS = ("body_pos", "body_quat", "site_rgba")
"""All that an episode changes in a model: where the furniture stands, and whether a stove glows."""


@contextmanager
def without_contacts(model: Any) -> Iterator[None]:
    """Placing needs no contacts, and they are many while all the objects still lie at the origin."""
    flags = model.opt.disableflags
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    try:
        yield
    finally:
        model.opt.disableflags = flags


@cache
def _with_split_model(problem: type) -> type:
    def initialize(env: Any, xml_string: None = None) -> None:
        env.split_model = models.split(env.model.get_xml())
        env.layout_as_built = [getattr(env.split_model.model, name).copy() for name in LAYOUT_ARRAYS]
        env.sim = MjSim(env.split_model.model)
        mujoco.mj_kinematics(env.sim.model._model, env.sim.data._data)
        env.initialize_time(env.control_freq)

    members = {"_initialize_sim": initialize, "_setup_observables": lambda env: {}}
    return type(problem.__name__, (problem,), members)


def build(task: LiberoTask) -> Any:
    """Build a task's environment as LIBERO's `OffScreenRenderEnv` does, but with no sensors, and compiled only once.

    It places the objects and judges success. It is never stepped.
    """
    try:
        return _build(task)
    except UserError:
        raise
    except Exception as error:  # LIBERO checks nothing, so a mistake in a file can raise anything.
        if task.file is None:
            raise
        cause = f"it does not know {error}" if isinstance(error, KeyError) else first_line(error) or repr(error)
        raise UserError(f"env.id: LIBERO cannot build {task.file}: {cause}") from None


def _build(task: LiberoTask) -> Any:
    with task.as_plain_file() as file, redirect_stdout(io.StringIO()):
        name = bddl_utils.get_problem_info(file)["problem_name"]
        if name not in TASK_MAPPING:
            raise UserError(
                f"env.id: LIBERO has no problem {name}, which {task.file} names. {suggest(name, TASK_MAPPING)}"
            )
        for seed in range(PLACING_ATTEMPTS):
            np.random.seed(seed)  # building places the objects, which can fail
            try:
                env = _with_split_model(TASK_MAPPING[name])(
                    file,
                    robots=["Panda"],
                    controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
                    initialization_noise=None,
                    use_camera_obs=False,
                    has_offscreen_renderer=False,
                    hard_reset=False,
                )
            except RandomizationError:
                continue
            if task.file:
                _check_goal(task, env)
                _check_places(task, env)
            return env
    raise UserError(f"env.id: the objects of {task.name} do not fit in their regions.")


def _check_goal(task: LiberoTask, env: Any) -> None:
    """LIBERO takes a goal with no conditions as reached."""
    goal = env.parsed_problem["goal_state"]
    if not goal:
        raise UserError(f"env.id: {task.name} has no :goal.")
    if any(isinstance(word, list) for condition in goal for word in condition):
        raise UserError(f"env.id: LIBERO takes as a :goal only an And of plain conditions, unlike that of {task.file}.")
    if all(condition in env.parsed_problem["initial_state"] for condition in goal):
        raise UserError(f"env.id: the :goal of {task.file} already holds under :init, so every episode would succeed.")
    env._check_success()  # which raises for a name that it does not know


def _check_places(task: LiberoTask, env: Any) -> None:
    """LIBERO leaves an object at the origin if it has no place, or one whose name is unknown."""
    known = [*env.parsed_problem["regions"], *env.objects_dict]
    places = {words[1]: words[2] for words in env.parsed_problem["initial_state"] if words[0] in ("on", "in")}
    for name in env.objects_dict:
        if name not in places:
            raise UserError(f"env.id: {task.file} gives {name} no place under :init.")
    for name, place in places.items():
        if place not in known:
            raise UserError(f"env.id: {task.file} puts {name} at {place}, which it lacks. {suggest(place, known)}")


def rotation_of(vector: np.ndarray) -> np.ndarray:
    """Turn a rotation vector into a matrix, with robosuite's own rounding to float32."""
    return transform_utils.quat2mat(transform_utils.axisangle2quat(vector)).astype(np.float64)
