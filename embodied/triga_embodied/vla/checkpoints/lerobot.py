"""Reading LeRobot's checkpoint layout: its config, and the two pipelines around the network. It imports no torch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from triga.results import progress
from triga_embodied.vla.checkpoints import files
from triga_embodied.vla.checkpoints.conventions import ConventionFiles, Json, reporting_damage
from triga_embodied.vla.checkpoints.statistics import Figures, Statistics
from triga_envs import UserError

PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor", "policy_postprocessor"
NORMALIZER, UNNORMALIZER = "normalizer_processor", "unnormalizer_processor"
STATE, ACTION = "observation.state", "action"
EPS = 1e-8
"""What LeRobot adds to a standard deviation."""
MODES = {"std": "MEAN_STD", "extremes": "MIN_MAX", "quantiles": "QUANTILES"}
"""LeRobot's name for each value of `policy.normalize`."""

_BARRIER = "Only Triga applies this policy's"
_FIELDS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
_REPRODUCED_STEPS = {
    *("rename_observations_processor", "to_batch_processor", "device_processor", "tokenizer_processor"),
    *("smolvla_new_line_processor", "pi0_new_line_processor", "pi05_prepare_state_tokenizer_processor_step"),
    *(NORMALIZER, UNNORMALIZER, "relative_actions_processor", "absolute_actions_processor"),
}
_REQUIRED_DEFAULTS = {
    "n_obs_steps": 1,
    "max_state_dim": 32,
    "max_action_dim": 32,
    "min_period": 0.004,
    "max_period": 4.0,
    "image_resolution": [224, 224],
    "adapt_to_pi_aloha": False,
    "add_image_special_tokens": False,
}
"""The keys of config.json of which only LeRobot's default is supported."""


def policy_type(folder: Path) -> str | None:
    """Return the kind of policy in a folder that LeRobot wrote, such as `smolvla`, and None for any other folder."""
    config = files.read_json(folder / "config.json", optional=True)
    return str(config["type"]) if "type" in config and "input_features" in config else None


def is_placeholder(camera: str) -> bool:
    """Return whether a camera is only numbered, as a base model's are."""
    return re.search(r"\.camera\d+$", camera) is not None


def is_statistics_file(file: Path) -> bool:
    return file.name.startswith((PREPROCESSOR, POSTPROCESSOR))


def keep_from_lerobot(folder: Path, needs: Sequence[str]) -> None:
    """Have LeRobot refuse an export that `needs` what it cannot apply, and would move the robot otherwise without.

    That takes a step that its registry lacks. Its error quotes the step's name.
    """
    if needs and (file := folder / f"{PREPROCESSOR}.json").exists():
        name = only_triga_applies(needs)
        pipeline = files.read_json(file)
        files.write_json(file, pipeline | {"steps": [{"registry_name": name, "config": {}}, *pipeline["steps"]]})
        progress.say(f"LeRobot will refuse this export. {name}")


def only_triga_applies(needs: Sequence[str]) -> str:
    return f"{_BARRIER} {' and '.join(needs)}. Run it with `triga serve` or triga.load_policy."


def _is_barrier(step: Json) -> bool:
    return str(step.get("registry_name")).startswith(_BARRIER)


@dataclass(frozen=True)
class LeRobotFiles(ConventionFiles):
    """The JSON files of a LeRobot checkpoint. Each step of a pipeline has a `registry_name` and a `config`."""

    folder: Path
    config: Json
    preprocessor: list[Json]
    postprocessor: list[Json]

    @classmethod
    def read(cls, folder: Path) -> LeRobotFiles | None:
        """Return None if LeRobot did not write the folder. Refuse whatever would give other actions than it does."""
        if policy_type(folder) is None:
            return None
        if not (folder / f"{PREPROCESSOR}.json").exists():
            raise UserError(
                f"{folder} has no {PREPROCESSOR}.json. If LeRobot wrote it before version 0.4, convert it with "
                f"`python -m lerobot.processor.migrate_policy_normalization --pretrained-path {folder}`."
            )
        with reporting_damage(folder):
            pipelines = (files.read_json(folder / f"{name}.json")["steps"] for name in (PREPROCESSOR, POSTPROCESSOR))
            read = cls(folder, files.read_json(folder / "config.json"), *pipelines)
            read.preprocessor[:] = [step for step in read.preprocessor if not _is_barrier(step)]
            for step in read.preprocessor:
                if step.get("registry_name") == "delta_actions_processor":  # This is LeRobot 0.5's name for it.
                    step["registry_name"] = "relative_actions_processor"
            read._refuse_unsupported()
        return read

    def step(self, name: str) -> Json:
        """Return the step with this registry name, or an empty one if neither pipeline has it."""
        steps = (step for step in (*self.preprocessor, *self.postprocessor) if step.get("registry_name") == name)
        return next(steps, {"config": {}})

    @property
    def tokenizer_name(self) -> str | None:
        return self.step("tokenizer_processor")["config"].get("tokenizer_name")

    @property
    def max_prompt_tokens(self) -> int:
        return self.step("tokenizer_processor")["config"]["max_length"]

    @property
    def denoise_steps_key(self) -> str:
        return "num_steps" if "num_steps" in self.config else "num_inference_steps"

    @property
    def denoise_steps(self) -> int:
        with reporting_damage(self.folder):
            return self.config[self.denoise_steps_key]

    def camera_names(self) -> list[str]:
        """If the preprocessor renames some cameras, any numbered ones that it leaves were absent in training."""
        features = self.config["input_features"].items()
        names = [name for name, feature in features if feature["type"] == "VISUAL" and ".empty_camera_" not in name]
        renames = self.step("rename_observations_processor")["config"].get("rename_map") or {}
        original = {new: old for old, new in renames.items()}
        names = [original.get(name, name) for name in names]
        return [name for name in names if not (original and is_placeholder(name))] or names

    def conventions(self) -> Json:
        with reporting_damage(self.folder):
            return {
                "resize": "lerobot",
                "crop": 1.0,
                "horizon": self.config["chunk_size"],
                "normalize": self._normalize(),
                "delta_dims": self._delta_dims(),
                "state_in_prompt": True,
            }

    def statistics(self) -> Statistics:
        with reporting_damage(self.folder):
            return {"action": self._figures(UNNORMALIZER, ACTION), "state": self._figures(NORMALIZER, STATE)}

    def _refuse_unsupported(self) -> None:
        for key, value in _REQUIRED_DEFAULTS.items():
            if self.config.get(key, value) != value:
                raise UserError(
                    f"{self.folder / 'config.json'} has {key}={self.config[key]}. Only {value} is supported."
                )
        for step in (*self.preprocessor, *self.postprocessor):
            if (name := step.get("registry_name") or step["class"]) not in _REPRODUCED_STEPS:
                raise UserError(f"{self.folder} has the processor step {name}, which is not supported.")
        if self._mode(NORMALIZER, "VISUAL") != "IDENTITY":
            raise UserError(f"{self.folder} normalises its frames with statistics, which is not supported.")
        if not self.camera_names() or self.max_prompt_tokens < 1:
            raise UserError(f"{self.folder} must read at least one camera and one token of text.")

    def _mode(self, step: str, kind: str) -> str:
        return self.step(step)["config"].get("norm_map", {}).get(kind, "IDENTITY")

    def _normalize(self) -> str:
        mode = self._mode(UNNORMALIZER, "ACTION")
        return next((ours for ours, theirs in MODES.items() if theirs == mode), "std")

    def _figures(self, step: str, feature: str) -> Figures:
        """Return a feature's statistics. Under `policy.normalize`, they scale it as its own mode does in LeRobot."""
        is_action = feature == ACTION
        mode = self._mode(step, "ACTION" if is_action else "STATE")
        (size,) = self.config["output_features" if is_action else "input_features"][feature]["shape"]
        file = self.step(step).get("state_file")
        stored = load_file(files.readable(self.folder / Path(file).name)) if file else {}
        own = {key.rpartition(".")[2]: row for key, row in stored.items() if key.rpartition(".")[0] == feature}
        if mode == "IDENTITY":
            # After `lerobot-train`, the config still has the base model's size of state.
            size = len(own["mean"]) if "mean" in own else size
            centre, radius = np.zeros(size), np.ones(size)
        elif not own.keys() >= set(_FIELDS[mode]):
            raise UserError(
                f"{self.folder} has no {' and '.join(_FIELDS[mode])} for {feature}, as is usual for a base model. Set "
                "policy.statistics to fit, on demonstrations, or to a JSON file, or to unit."
            )
        else:
            first, second = (own[field].astype(float) for field in _FIELDS[mode])
            centre, radius = (first, second) if mode == "MEAN_STD" else ((first + second) / 2, (second - first) / 2)
        wanted = MODES[self._normalize()]
        if mode != wanted:
            rows = (centre, radius) if wanted == "MEAN_STD" else (centre - radius, centre + radius)
            own |= dict(zip(_FIELDS[wanted], rows, strict=True))
        return {field: row.tolist() for field, row in own.items() if field != "count"}

    def _delta_dims(self) -> int:
        """Count the dimensions that are predicted relative to the state. They must come first."""
        relative = self.step("relative_actions_processor")["config"]
        if not relative.get("enabled"):
            return 0
        (size,) = self.config["output_features"][ACTION]["shape"]
        excluded = [word.lower() for word in relative.get("exclude_joints") or () if word]
        names = (relative.get("action_names") or [])[:size]
        absolute = [index for index, name in enumerate(names) if any(word in name.lower() for word in excluded)]
        if absolute != list(range(size - len(absolute), size)):
            raise UserError(
                f"{self.folder} predicts relative actions in all dimensions but {absolute}. That is supported only if "
                "the absolute ones come last."
            )
        return size - len(absolute)
