"""The small files of a SmolVLA's SmolVLM2, and LeRobot's files for a SmolVLA that starts from a plain one."""

import logging
from pathlib import Path

from triga import pretrained
from triga_embodied.vla.checkpoints import files, lerobot
from triga_embodied.vla.checkpoints.conventions import Json
from triga_embodied.vla.checkpoints.lerobot import LeRobotFiles
from triga_embodied.vla.robot.prompts import open_tokenizer
from triga_embodied.vla.smolvla import sizes
from triga_embodied.vla.smolvla.config import SmolVLAConfig

log = logging.getLogger("triga.vla")


class Backbone:
    """A SmolVLM2's config and tokenizer, which a LeRobot checkpoint only names."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._warned = folder, False
        self.config = files.read_json(folder / "config.json")
        tokenizer_config = files.read_json(folder / "tokenizer_config.json", optional=True)
        self._truncates_left = tokenizer_config.get("truncation_side") == "left"
        open_tokenizer(folder / "tokenizer.json")

    def tokenize(self, instruction: str, longest: int) -> list[int]:
        text = instruction.removesuffix("\n") + "\n"
        ids = open_tokenizer(self.folder / "tokenizer.json").encode(text).ids
        if len(ids) > longest and not self._warned and log.isEnabledFor(logging.WARNING):
            self._warned = True
            log.warning(f"the prompt {text[:40]!r} has {len(ids)} tokens. As in LeRobot, {longest} are read.")
        return ids[-longest:] if self._truncates_left else ids[:longest]


def new_lerobot_files(settings: SmolVLAConfig, folder: Path, backbone: Backbone) -> LeRobotFiles:
    """Describe a new SmolVLA on the plain SmolVLM2 in `folder`. An export adds its cameras, sizes and statistics."""
    name = files.parts(settings.path)[0]
    name = str(folder.resolve()) if Path(name).expanduser().is_dir() else name.removeprefix(pretrained.MODELSCOPE)
    config = {"type": settings.name, "vlm_model_name": name, **sizes.new_architecture(settings, backbone.config)}
    config |= {"tokenizer_max_length": settings.max_prompt_tokens, "num_steps": settings.denoise_steps}
    config |= {"chunk_size": settings.horizon, "output_features": {}}
    frame = {"type": "VISUAL", "shape": [3, *config["resize_imgs_with_padding"]]}
    config["input_features"] = {"observation.images.camera1": frame}

    tokenizer = {"tokenizer_name": name, "max_length": settings.max_prompt_tokens, "padding": "longest"}
    before = {
        "rename_observations_processor": {"rename_map": {}},
        "to_batch_processor": {},
        "smolvla_new_line_processor": {},
        "tokenizer_processor": tokenizer,
        "device_processor": {"device": "cpu"},
        lerobot.NORMALIZER: {},
    }
    after = {lerobot.UNNORMALIZER: {}, "device_processor": {"device": "cpu"}}
    return LeRobotFiles(folder, config, _steps(before), _steps(after))


def _steps(configs: Json) -> list[Json]:
    return [{"registry_name": name, "config": config} for name, config in configs.items()]
