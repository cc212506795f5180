"""A prompt's images: stored once as their files' bytes, and made into a vision-language model's inputs when read."""

import io
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from transformers import AutoProcessor
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import cached_file

from triga import UserError, pretrained
from triga_reasoning.config.text import CausalLMConfig

BY_GRID = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
"""An image is one token for each cell of its grid. Their own processors need torchvision, though only for videos."""
VLM_TYPES = (*BY_GRID, "idefics3")


def pack(files: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(len(file).to_bytes(8, "little") + file for file in files), dtype=np.uint8)


def unpack(row: Tensor | np.ndarray) -> list[Image.Image]:
    """Decode a row's images. They come upright, and with any transparency on white, as a diagram is drawn."""
    stream, images = io.BytesIO((row.cpu().numpy() if isinstance(row, Tensor) else row).tobytes()), []
    while size := int.from_bytes(stream.read(8), "little"):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(stream.read(size)))).convert("RGBA")
        images.append(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))
    return images


class ImageProcessor:
    """What turns a prompt's images into a vision-language model's inputs."""

    def __init__(self, config: CausalLMConfig, model: Any) -> None:
        """Load the image processor of a model, whose transformers config is `model`."""
        self._token, self._processor = model.image_token_id, None
        options = {**config.image_options, "backend": "pil"}  # so that torchvision's presence changes no pixel
        self.image_processor = pretrained.load(AutoImageProcessor, "policy.path", config.path, **options)
        if unknown := [
            key for key in config.image_options if key not in self.image_processor.valid_kwargs.__annotations__
        ]:
            raise UserError(f"policy.image_options.{unknown[0]} is not an option of this model's image processor.")
        # Some keep their chat template apart from the tokenizer's.
        self._path, template = config.path, _file(config.path, "chat_template.json")
        self.template: str | None = json.loads(template.read_bytes())["chat_template"] if template else None
        if model.model_type not in BY_GRID:
            self._processor = pretrained.load(AutoProcessor, "policy.path", config.path)
            self._processor.image_processor = self.image_processor

    def expand(self, text: str, ids: Sequence[int], images: list[Image.Image]) -> list[int]:
        """Replace each image's one token in a prompt, which is given as both text and ids, with all that image's
        tokens.
        """
        if (places := list(ids).count(self._token)) != len(images):
            raise ValueError(f"its prompt has places for {places} images, and it has {len(images)}")
        if self._processor:
            return list(self._processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0])
        count = self.image_processor.get_number_of_image_patches
        cells = (count(image.height, image.width, {}) // self.image_processor.merge_size**2 for image in images)
        return [copy for id in ids for copy in [id] * (next(cells) if id == self._token else 1)]

    def pixels(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the model's arguments for these rows of packed images, in order."""
        images = [found for found in map(unpack, rows) if found]
        return dict(self.image_processor(images, return_tensors="pt")) if images else {}

    def save(self, folder: Path) -> None:
        (self._processor or self.image_processor).save_pretrained(folder)
        if video := _file(self._path, "video_preprocessor_config.json"):
            shutil.copyfile(video, folder / video.name)


def _file(path: str, name: str) -> Path | None:
    for offline in (True, False):
        with suppress(OSError):
            if file := cached_file(pretrained.source("policy.path", path), name, local_files_only=offline):
                return Path(file)
    return None
