"""BEHAVIOR-1K's challenge tasks in OmniGibson 3.7, set up as the 2025 challenge's evaluator does.

Written against OmniGibson's source, and never run on it. A process holds one scene, and so one slot and one task.
"""

import csv
import gc
import importlib.util
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from triga_envs import machine
from triga_envs.errors import UserError, suggest
from triga_envs.protocol import HELD_OUT, End
from triga_envs.simulator import Outcome, Simulator, versions

INSTALL = (
    "Install it with `./setup.sh --new-env --omnigibson --bddl --joylo --eval --dataset` in a clone of "
    "github.com/StanfordVL/BEHAVIOR-1K at v3.7, and set env.python to that environment's Python."
)
_DATA = {
    "omnigibson-robot-assets": "--download_omnigibson_robot_assets",
    "behavior-1k-assets": "--download_behavior_1k_assets",
    "2025-challenge-task-instances": "--download_2025_challenge_task_instances",
}
_CAMERAS = {"image": "head", "wrist_image": "left_wrist", "right_wrist_image": "right_wrist"}
_RENDERS = 3
"""The number of renders by which a frame can lag the physics."""


def make(task: str, **options: Any) -> Simulator:
    if importlib.util.find_spec("omnigibson") is None:
        raise UserError(f"{sys.executable} has no OmniGibson. {INSTALL}")
    if machine.gpu_uuid() is None:
        raise UserError("BEHAVIOR needs a GPU with ray tracing, and this env worker has none.")
    os.environ["OMNIGIBSON_HEADLESS"] = "1"
    os.environ.setdefault("OMNI_TELEMETRY_DISABLE_ANONYMOUS_DATA", "1")
    return Behavior(task, **options)


class Behavior(Simulator):
    """The simulator of BEHAVIOR-1K's challenge tasks.

    It observes the head's `image`, `wrist_image` (left), `right_wrist_image`, the `instruction`, and R1Pro's 256
    numbers of `state`. An action is its 23 controls, unnormalised. Evaluation takes the public test instances.
    """

    replay_safe = True
    trials = 10
    benchmark_differences = ("a state with the base's pose, which the challenge's standard track forbids",)
    steps_a_second, steps_a_frame = 30, 6

    def __init__(
        self, task: str, *, image_size: int = 224, wrist_image_size: int | None = None, instruction: str | None = None
    ) -> None:
        try:
            self._og = import_module("omnigibson")
            macros = import_module("omnigibson.macros")
            self._utils = import_module("omnigibson.learning.utils.eval_utils")
        except (AssertionError, ImportError) as error:  # it asserts that its data folder exists
            raise UserError(f"OmniGibson cannot be imported: {error}. {INSTALL}") from None
        if task not in (numbers := self._utils.TASK_NAMES_TO_INDICES):
            raise UserError(f"env.id: BEHAVIOR's challenge has no task {task}. {suggest(task, numbers)}")
        self._read_instances(Path(macros.gm.DATA_PATH), numbers[task])
        self.tasks, self.instruction = [task], instruction or task.replace("_", " ")
        self.about = versions("omnigibson", "isaacsim", "bddl")

        self._env = self._og.Environment(configs=self._configure(task, macros))
        gc.enable()  # Isaac Sim turns it off
        self._robot = self._env.scene.object_registry("name", "robot_r1")
        self.action_shape = (self._robot.action_dim,)
        self._cameras = {key: self._utils.ROBOT_CAMERA_NAMES["R1Pro"][name] for key, name in _CAMERAS.items()}
        for key, name in self._cameras.items():
            camera = self._robot.sensors[name.split("::")[1]]
            if key == "image":
                camera.horizontal_aperture = 40.0
            camera.image_height = camera.image_width = image_size if key == "image" else wrist_image_size or image_size
        self._env.load_observation_space()

    def time_limit(self, task: int) -> int:
        return self._limit

    def reset(self, task: int, seed: int) -> None:
        """Begin an episode. OmniGibson takes no seed, so the seed chooses one of the task's instances."""
        instances = self._test if seed < HELD_OUT else self._train
        self._env.reset()
        self._load(instances[seed % len(instances)])
        self._env.reset()
        self._seen: dict[str, Any] | None = None

    def step(self, action: np.ndarray) -> Outcome:
        with self._og.sim.render_on_step(False):
            _, reward, terminated, _, info = self._env.step(action)
        self._seen = None
        return Outcome(float(reward), End.TERMINATED if terminated else End.OPEN, bool(info["done"]["success"]))

    def observe(self) -> dict[str, Any]:
        if self._seen is None:
            for _ in range(_RENDERS):
                self._og.sim.render()
            raw = self._utils.flatten_obs_dict(self._env.get_obs()[0])
            self._seen = {key: raw[f"{name}::rgb"][..., :3].cpu().numpy().copy() for key, name in self._cameras.items()}
            self._seen["state"] = raw["robot_r1::proprio"].cpu().numpy().astype(np.float32)
        return self._seen | {"instruction": self.instruction}

    def render(self) -> np.ndarray:
        return self.observe()["image"]

    def close(self) -> None:
        self._og.shutdown()

    def _read_instances(self, data: Path, number: int) -> None:
        if flags := [flag for folder, flag in _DATA.items() if not (data / folder).is_dir()]:
            command = f"{sys.executable} -m omnigibson.utils.asset_utils {' '.join(flags)}"
            raise UserError(f"BEHAVIOR needs assets in {data}. Fetch them with `{command}`, which shows their licence.")
        metadata = data / "2025-challenge-task-instances/metadata"
        episodes = map(json.loads, (metadata / "episodes.jsonl").read_text("utf-8").splitlines())
        shown = [episode for episode in episodes if episode["episode_index"] // 10_000 == number]
        self._train = [episode["episode_index"] // 10 % 1000 for episode in shown]
        self._limit = int(2 * np.mean([episode["length"] for episode in shown]))
        rows = list(csv.reader((metadata / "test_instances.csv").read_text("utf-8").splitlines()))
        self._test = [int(instance) for instance in rows[1 + number][2].split(",")][: self.trials]

    def _configure(self, task: str, macros: Any) -> dict[str, Any]:
        macros.gm.ENABLE_FLATCACHE, macros.gm.USE_GPU_DYNAMICS, macros.gm.ENABLE_TRANSITION_RULES = True, False, True
        try:
            teleop = import_module("gello.robots.sim_robot.og_teleop_utils")
            rules = import_module("gello.robots.sim_robot.og_teleop_cfg").DISABLED_TRANSITION_RULES
        except ImportError as error:
            raise UserError(f"BEHAVIOR's robot settings cannot be imported: {error}. {INSTALL}") from None
        with macros.macros.unlocked():
            macros.macros.robots.manipulation_robot.GRASP_WINDOW = 0.75
        for rule in rules:
            rule.ENABLED = False
        settings = {"task_name": task, "task_cfg": teleop.load_available_tasks()[task][0]}
        config = self._utils.generate_basic_environment_config(**settings)
        senses = {
            "obs_modalities": ["proprio", "rgb"],
            "proprio_obs": list(self._utils.PROPRIOCEPTION_INDICES["R1Pro"]),
        }
        config["robots"] = [teleop.generate_robot_config(**settings) | senses]
        config["task"]["termination_config"]["max_steps"] = 2**31  # the time limit is the host's
        config["task"]["include_obs"] = False
        return config

    def _load(self, instance: int) -> None:
        """Put the robot and the task's objects where an instance has them, and make that what a reset returns to."""
        task, scene = self._env.task, self._env.scene
        stem = task.get_cached_activity_scene_filename(
            scene_model=task.scene_name,
            activity_name=task.activity_name,
            activity_definition_id=task.activity_definition_id,
            activity_instance_id=instance,
        )
        folder = Path(import_module("omnigibson.utils.asset_utils").get_task_instance_path(task.scene_name), "json")
        file = folder / f"{task.scene_name}_task_{task.activity_name}_instances" / f"{stem}-tro_state.json"
        to_tensors = import_module("omnigibson.utils.python_utils").recursively_convert_to_torch
        for name, state in to_tensors(json.loads(file.read_bytes())).items():
            if name == "robot_poses":
                pose = state[self._robot.model_name][0]
                self._robot.set_position_orientation(pose["position"], pose["orientation"])
                scene.write_task_metadata(key=name, data=state)
            else:
                task.object_scope[name].load_state(state, serialized=False)
        for _ in range(25):  # loaded objects jitter
            self._og.sim.step_physics()
            for entity in task.object_scope.values():
                if entity.exists and not entity.is_system:
                    entity.keep_still()
        scene.update_initial_file()
        scene.reset()
