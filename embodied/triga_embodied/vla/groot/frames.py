"""How GR00T's processor and then Qwen3-VL's resize [frames, height, width, 3] bytes, on the host."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from triga_embodied.vla.groot.sizes import USUAL_SIDE

_USUAL_CROP = 230


@dataclass(frozen=True)
class Geometry:
    """A checkpoint's way with frames: resize, crop the centre, resize again, and fit whole tokens."""

    target: tuple[int, int]
    edge: int
    """The side of the first resize."""
    crop: float
    """The share of each side that is kept."""
    with_opencv: bool
    """Whether OpenCV resizes, as under albumentations, which keeps the aspect ratio. Torchvision's way does not."""
    letterbox: bool
    token_side: int
    least_pixels: int
    most_pixels: int

    @classmethod
    def read(cls, processor: Mapping[str, Any], qwen_processor: Mapping[str, Any], token_side: int) -> "Geometry":
        if processor.get("image_target_size"):
            height, width = processor["image_target_size"]
            cropped = (processor.get("image_crop_size") or [height])[0]
            edge, crop = processor.get("shortest_image_edge") or height, processor.get("crop_fraction")
        else:
            height, width, cropped, edge, crop = USUAL_SIDE, USUAL_SIDE, _USUAL_CROP, USUAL_SIDE, None
        areas = qwen_processor.get("size") or {}
        return cls(
            target=(height, width),
            edge=edge,
            crop=crop or cropped / height,
            with_opencv=bool(processor.get("use_albumentations")),
            letterbox=bool(processor.get("letter_box_transform")),
            token_side=token_side,
            least_pixels=qwen_processor.get("min_pixels") or areas.get("shortest_edge", 56**2),
            most_pixels=qwen_processor.get("max_pixels") or areas.get("longest_edge", 1280 * 28**2),
        )

    def __call__(self, frames: Tensor) -> Tensor:
        frames = _squared(frames) if self.letterbox else frames
        if self.with_opencv:
            frames = self._to_edge(frames)
            frames = self._to_edge(_centre(frames, *(int(side * self.crop) for side in frames.shape[1:3])))
        else:
            kept = round(self.edge * self.crop)
            frames = _bicubic(_centre(_bicubic(frames, self.edge, self.edge), kept, kept), *self.target)
        return _bicubic(frames, *self._in_whole_tokens(*frames.shape[1:3]))

    def _to_edge(self, frames: Tensor) -> Tensor:
        import cv2

        height, width = frames.shape[1:3]
        scale = self.edge / min(height, width)
        size = (round(width * scale), round(height * scale))
        resized = [cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames.numpy()]
        return torch.from_numpy(np.stack(resized))

    def _in_whole_tokens(self, height: int, width: int) -> tuple[int, int]:
        """Return the nearest size that Qwen3-VL takes."""
        step, scale, to_integer = self.token_side, 1.0, round
        area = round(height / step) * round(width / step) * step**2
        if area > self.most_pixels:
            scale, to_integer = math.sqrt(self.most_pixels / (height * width)), math.floor  # type: ignore[assignment]
        elif area < self.least_pixels:
            scale, to_integer = math.sqrt(self.least_pixels / (height * width)), math.ceil  # type: ignore[assignment]
        return max(1, to_integer(height * scale / step)) * step, max(1, to_integer(width * scale / step)) * step


def _squared(frames: Tensor) -> Tensor:
    rows, columns = (max(frames.shape[1:3]) - side for side in frames.shape[1:3])
    return pad(frames, (0, 0, columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


def _centre(frames: Tensor, height: int, width: int) -> Tensor:
    top, left = (frames.shape[1] - height) // 2, (frames.shape[2] - width) // 2
    return frames[:, top : top + height, left : left + width]


def _bicubic(frames: Tensor, height: int, width: int) -> Tensor:
    """Torchvision resizes bytes as bytes, which rounds otherwise than resizing floats does."""
    if frames.shape[1:3] == (height, width):
        return frames
    resized = interpolate(frames.permute(0, 3, 1, 2), (height, width), mode="bicubic", antialias=True)
    return resized.permute(0, 2, 3, 1)
