"""Writing all that LeRobot loads with a flow policy, but for its weights."""

import copy
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from triga_embodied.vla.checkpoints import files
from triga_embodied.vla.checkpoints.conventions import Json
from triga_embodied.vla.checkpoints.lerobot import (
    ACTION,
    MODES,
    NORMALIZER,
    POSTPROCESSOR,
    PREPROCESSOR,
    STATE,
    UNNORMALIZER,
    LeRobotFiles,
    is_placeholder,
    keep_from_lerobot,
)
from triga_embodied.vla.flow.config import FlowConfig
from triga_embodied.vla.robot.adapter import Robot

_CAMERA_NAMES = {"image": "observation.images.image", "wrist_image": "observation.images.image2"}
"""What LeRobot calls LIBERO's cameras. They take the place of a base model's numbered ones."""


def write(source: LeRobotFiles, settings: FlowConfig, robot: Robot, folder: Path) -> None:
    """Write the `source` checkpoint's config and pipelines, with this run's sizes, sampling and statistics."""
    config = copy.deepcopy(source.config)
    if all(map(is_placeholder, source.camera_names())):
        frame = config["input_features"][source.camera_names()[0]]
        config["input_features"] = {_CAMERA_NAMES.get(key, f"observation.images.{key}"): frame for key in robot.cameras}
    config["input_features"][STATE] = {"type": "STATE", "shape": [robot.state_dims]}
    config["output_features"][ACTION] = {"type": "ACTION", "shape": [robot.action_dims]}
    mode = MODES[settings.normalize]
    config["normalization_mapping"] = {"VISUAL": "IDENTITY", "STATE": mode, "ACTION": mode}
    config["chunk_size"], config["n_action_steps"] = settings.horizon, robot.chunk
    config[source.denoise_steps_key] = settings.denoise_steps
    # With the source's, `lerobot-train` would upload over it, and a loader would look for an adapter.
    config |= {"repo_id": None, "push_to_hub": False, "pretrained_path": None, "use_peft": False}
    files.write_json(folder / "config.json", config)

    statistics = _flat_statistics(robot)
    for name, steps in {PREPROCESSOR: source.preprocessor, POSTPROCESSOR: source.postprocessor}.items():
        steps = copy.deepcopy(steps)
        for index, step in enumerate(steps):
            if step["registry_name"] in (NORMALIZER, UNNORMALIZER):
                step["config"] |= _normalizer_config(config, step["registry_name"])
                step["state_file"] = f"{name}_step_{index}_{step['registry_name']}.safetensors"
                (folder / step["state_file"]).write_bytes(save(statistics))
        files.write_json(folder / f"{name}.json", {"name": name, "steps": steps})
    keep_from_lerobot(folder, _unapplied_settings(source, robot))


def _normalizer_config(config: Json, step: str) -> Json:
    inputs = config["input_features"] if step == NORMALIZER else {}
    return {"features": inputs | config["output_features"], "norm_map": config["normalization_mapping"]}


def _flat_statistics(robot: Robot) -> dict[str, np.ndarray]:
    """Name each row of the statistics as LeRobot does, such as `action.mean`."""
    features = {"action": (ACTION, robot.action_dims), "state": (STATE, robot.state_dims)}
    return {
        f"{feature}.{field}": np.array(row[:size], dtype=np.float32)
        for what, (feature, size) in features.items()
        for field, row in robot.statistics.get(what, {}).items()
        if field != "mask" and isinstance(row, list)
    }


def _unapplied_settings(source: LeRobotFiles, robot: Robot) -> list[str]:
    applied = source.conventions() | {"gripper": "none"}
    del applied["horizon"], applied["normalize"]  # The export takes those from the settings.
    return robot.unapplied_by_others(applied)
