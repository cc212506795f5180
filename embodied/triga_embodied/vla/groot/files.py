"""GR00T's JSON files: NVIDIA's layout, which exports have, and LeRobot's, which is read as NVIDIA's. No torch here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from triga import pretrained
from triga.results import progress
from triga_embodied.vla.checkpoints import files, lerobot
from triga_embodied.vla.checkpoints.conventions import ConventionFiles, Json, reporting_damage
from triga_embodied.vla.checkpoints.statistics import Figures, Statistics
from triga_envs import UserError

LIBERO = "libero_sim"
"""The one embodiment whose gripper NVIDIA's and LeRobot's programs convert."""
USUAL_HORIZON = 40
GEOMETRY_KEYS = (
    *("image_target_size", "image_crop_size", "shortest_image_edge", "crop_fraction"),
    *("use_albumentations", "letter_box_transform"),
)

_MODEL_TYPE = "Gr00tN1d7"
_PROCESSOR, _STATISTICS, _EMBODIMENTS = "processor_config.json", "statistics.json", "embodiment_id.json"
_FOR_TRIGA = ", for Triga only"
"""The end of an embodiment's name in statistics.json, which hides it from programs that would misread the policy."""
_USUAL_EMBODIMENTS = {"simpler_env_google": 0, "simpler_env_widowx": 1, LIBERO: 2, "new_embodiment": 10}
_REQUIRED_OF_PROCESSOR = {
    "clip_outliers": True,
    "apply_sincos_state_encoding": False,
    "use_mean_std": False,
    "exclude_state": False,
}
_PACK, _ENCODE = "groot_n1_7_pack_inputs_v1", "groot_n1_7_vlm_encode_v1"
_REPRODUCED_STEPS = {_PACK, _ENCODE, "rename_observations_processor", "to_batch_processor", "device_processor"}
_FIELDS = ("min", "max", "mean", "std", "q01", "q99")


@dataclass(frozen=True)
class GrootFiles(ConventionFiles):
    """The JSON files of a GR00T checkpoint, for one of its embodiments."""

    folder: Path
    config: Json
    """The network's sizes."""
    processor: Json
    """NVIDIA's `processor_kwargs`: the frames' geometry, and each embodiment's cameras and groups of joints."""
    grouped_statistics: Json
    """By embodiment, then `state` or `action`, and then group of joints."""
    embodiment_ids: Mapping[str, int]
    embodiment: str

    @classmethod
    def read(cls, folder: Path, embodiment: str | None) -> GrootFiles:
        """Read a checkpoint's files. Refuse whatever would give other actions than NVIDIA's code does."""
        with reporting_damage(folder):
            read = cls._of_lerobot(folder) if lerobot.policy_type(folder) else cls._of_nvidia(folder)
            config, processor, statistics, ids = read
            found = cls(folder, config, processor, statistics, ids, embodiment or _only_embodiment(folder, statistics))
            found._refuse_unsupported()
        return found

    @staticmethod
    def _of_nvidia(folder: Path) -> tuple[Json, Json, Json, Json]:
        config = _network_config(folder)
        folder = folder / "processor" if (folder / "processor" / _PROCESSOR).exists() else folder
        processor = files.read_json(folder / _PROCESSOR)["processor_kwargs"]
        stored = files.read_json(folder / _STATISTICS, optional=True)
        statistics = {name.removesuffix(_FOR_TRIGA): entry for name, entry in stored.items()}
        return config, processor, statistics, files.read_json(folder / _EMBODIMENTS, optional=True)

    @staticmethod
    def _of_lerobot(folder: Path) -> tuple[Json, Json, Json, Json]:
        """`lerobot-train` only names its base model's config, and keeps the rest in two steps of its pipeline."""
        own = files.read_json(folder / "config.json")
        pipeline = files.read_json(folder / f"{lerobot.PREPROCESSOR}.json")["steps"]
        steps = {step["registry_name"]: step for step in pipeline}
        if unknown := sorted(steps.keys() - _REPRODUCED_STEPS):
            raise UserError(f"{folder} has the processor step {unknown[0]}, which is not supported.")
        base = pretrained.fetch(f"{folder}'s base_model_path", own["base_model_path"], ["config.json"])
        config = _network_config(base)
        config["num_inference_timesteps"] = own.get("num_inference_timesteps") or config.get("num_inference_timesteps")

        pack, encode = steps[_PACK]["config"], steps[_ENCODE]["config"]
        embodiment, modalities, statistics = pack["embodiment_tag"], pack["modality_config"], pack["raw_stats"]
        if bool(own.get("action_decode_transform")) != (embodiment == LIBERO):
            raise UserError(f"{folder} has an action_decode_transform that is not its embodiment's usual one.")
        processor = {key: encode.get(key) for key in GEOMETRY_KEYS}
        processor |= {key: pack[key] for key in ("formalize_language", "clip_outliers", "use_percentiles")}
        if not statistics:  # It was trained for a new robot, between its data set's extremes.
            cameras = sorted(name for name, feature in own["input_features"].items() if feature["type"] == "VISUAL")
            horizon = min(own["chunk_size"], pack["valid_action_horizon"])
            modalities = _modalities(pack["video_modality_keys"] or cameras, horizon)
            rows = load_file(files.readable(folder / Path(steps[_PACK]["state_file"]).name))
            statistics = {
                what: {what: {key: rows[f"{feature}.{key}"].tolist() for key in _FIELDS if f"{feature}.{key}" in rows}}
                for what, feature in {"state": lerobot.STATE, "action": lerobot.ACTION}.items()
            }
            processor["use_percentiles"] = False
        processor |= {"modality_configs": {embodiment: modalities}, "use_relative_action": True}
        return config, processor, {embodiment: statistics}, pack["embodiment_mapping"]

    @property
    def embodiment_id(self) -> int:
        """The row of the network's encoders and decoder that belongs to this robot."""
        return self._known_ids[self.embodiment]

    @property
    def denoise_steps(self) -> int:
        return self.config.get("num_inference_timesteps") or 4

    @property
    def strips_punctuation(self) -> bool:
        return self.processor.get("formalize_language", True)

    def camera_names(self) -> list[str]:
        return self._modalities.get("video", {}).get("modality_keys", [])

    def conventions(self) -> Json:
        recorded = {
            "embodiment": self.embodiment,
            "normalize": "quantiles" if self.processor.get("use_percentiles") else "extremes",
        }
        if not self._modalities:  # The robot is new to it.
            return recorded
        gripper = "libero" if self.embodiment == LIBERO else "none"
        return recorded | {"horizon": len(self._modalities["action"]["delta_indices"]), "gripper": gripper}

    def statistics(self) -> Statistics:
        if not (self._modalities and self.grouped_statistics.get(self.embodiment)):
            raise UserError(
                f"{self.folder} has no statistics for policy.embodiment={self.embodiment}. Set policy.statistics to "
                "fit, on demonstrations, or to a JSON file, or to unit."
            )
        with reporting_damage(self.folder):
            self._refuse_unsupported_scaling()
            return {what: self._joined(what) for what in ("action", "state")}

    def write(
        self, folder: Path, statistics: Statistics, cameras: Sequence[str], settings: Json, needs: Sequence[str]
    ) -> None:
        """Write NVIDIA's files for this embodiment, with a run's statistics, cameras and `policy.*` settings.

        Other programs find no statistics in an export that `needs` what they cannot apply, and so refuse it.
        """
        own_cameras = self.camera_names() if len(self.camera_names()) == len(cameras) else cameras
        modalities = _modalities(own_cameras, settings["horizon"])
        grouped = {}
        for what, figures in statistics.items():
            sizes = self._group_sizes(what, len(next(iter(figures.values()))))
            modalities[what]["modality_keys"] = list(sizes)
            grouped[what] = _split(figures, sizes)
        modalities["language"] = self._modalities.get("language", modalities["language"])
        processor = self.processor | {"modality_configs": {self.embodiment: modalities}, "use_relative_action": False}
        processor |= {"use_percentiles": settings["normalize"] == "quantiles"}
        processor |= {"max_action_horizon": self.config.get("action_horizon", USUAL_HORIZON)}

        files.write_json(folder / "config.json", self.config | {"num_inference_timesteps": settings["denoise_steps"]})
        files.write_json(folder / _PROCESSOR, {"processor_class": "Gr00tN1d7Processor", "processor_kwargs": processor})
        files.write_json(folder / _EMBODIMENTS, self._known_ids)
        files.write_json(folder / _STATISTICS, {self.embodiment + _FOR_TRIGA * bool(needs): grouped})
        if needs:
            progress.say(f"LeRobot will refuse this export. {lerobot.only_triga_applies(needs)}")

    @property
    def _known_ids(self) -> Mapping[str, int]:
        return {**_USUAL_EMBODIMENTS, **self.embodiment_ids}

    @property
    def _modalities(self) -> Json:
        return self.processor.get("modality_configs", {}).get(self.embodiment) or {}

    def _groups(self, what: str) -> dict[str, Figures]:
        """Return the statistics of each group of joints of the state or the action, in the vector's order."""
        stored = self.grouped_statistics.get(self.embodiment, {}).get(what)
        return {name: stored[name] for name in self._modalities[what]["modality_keys"]} if stored else {}

    def _joined(self, what: str) -> Figures:
        groups = self._groups(what).values()
        shared = (field for field in _FIELDS if all(field in group for group in groups))
        return {field: [number for group in groups for number in group[field]] for field in shared}

    def _group_sizes(self, what: str, total: int) -> dict[str, int]:
        """Keep the checkpoint's groups of joints if they still cover the vector. Otherwise it is one group."""
        sizes = {name: len(figures["min"]) for name, figures in self._groups(what).items()}
        return sizes if sum(sizes.values()) == total else {what: total}

    def _refuse_unsupported(self) -> None:
        if self.embodiment not in self._known_ids:
            known = ", ".join(sorted(self._known_ids))
            raise UserError(f"policy.embodiment={self.embodiment} is not in {self.folder}, which has: {known}.")
        for key, value in _REQUIRED_OF_PROCESSOR.items():
            if self.processor.get(key, value) != value:
                raise UserError(f"{self.folder} has {key}={self.processor[key]}. Only {value} is supported.")
        if len(self._modalities.get("video", {}).get("delta_indices", [0])) > 1:
            raise UserError(f"policy.embodiment={self.embodiment} reads earlier frames too, which is not supported.")

    def _refuse_unsupported_scaling(self) -> None:
        kinds = {str(group.get("rep")).lower() for group in self._modalities["action"].get("action_configs") or ()}
        is_relative = "relative" in kinds and self.processor.get("use_relative_action")
        if is_relative or any(self._modalities[what].get("mean_std_embedding_keys") for what in ("state", "action")):
            kind = "actions relative to its state" if is_relative else "joints that are scaled by their mean"
            raise UserError(
                f"in {self.folder}, policy.embodiment={self.embodiment} has {kind}, which is not supported. It can be "
                "fine-tuned without them, with policy.statistics=fit."
            )


def _network_config(folder: Path) -> Json:
    config = files.read_json(folder / "config.json")
    if (kind := config.get("model_type")) != _MODEL_TYPE:
        raise UserError(f"{folder} has model_type={kind}. policy=groot is GR00T N1.7, which has {_MODEL_TYPE}.")
    return config


def _only_embodiment(folder: Path, statistics: Json) -> str:
    if len(statistics) != 1:
        has = f"It has statistics for: {', '.join(sorted(statistics))}. " if statistics else ""
        raise UserError(f"set policy.embodiment for {folder}. {has}A robot of your own takes new_embodiment.")
    return next(iter(statistics))


def _modalities(cameras: Sequence[str], horizon: int) -> Json:
    """Describe a robot whose state and action are one group each."""
    keys = {
        "video": [name.removeprefix("observation.images.") for name in cameras],
        "state": ["state"],
        "action": ["action"],
        "language": ["annotation.human.task_description"],
    }
    steps = dict.fromkeys(keys, 1) | {"action": horizon}
    return {what: {"delta_indices": list(range(steps[what])), "modality_keys": names} for what, names in keys.items()}


def _split(figures: Figures, sizes: Mapping[str, int]) -> Json:
    groups, start = {}, 0
    for name, size in sizes.items():
        groups[name] = {field: figures[field][start : start + size] for field in _FIELDS if field in figures}
        start += size
    return groups
