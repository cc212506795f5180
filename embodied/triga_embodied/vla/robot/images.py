"""How published pipelines resize [frames, height, width, 3] bytes. All but LeRobot's give 224 px bytes.

OpenVLA's were TensorFlow's. A pixel that is one level off moves an action, so these keep its order of float32 steps.
"""

import io
import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triga.device import full_precision, upload
from triga_embodied.vla.robot import resample
from triga_embodied.vla.sizes import SIDE


def jpeg(frames: Tensor, *, turn: bool = False) -> Tensor:
    """Encode frames as JPEG and decode them again, as TensorFlow does. With `turn`, first turn them by 180°.

    Pillow's own decoder lacks its fast transform, and is a level off.
    """
    import simplejpeg

    def trip(image: Image.Image) -> np.ndarray:
        image = image.transpose(Image.Transpose.ROTATE_180) if turn else image  # sooner than torch's `flip`
        image.save(encoded := io.BytesIO(), "JPEG", quality=95, subsampling="4:2:0")
        return simplejpeg.decode_jpeg(encoded.getvalue(), fastdct=True, fastupsample=False)

    return resample.on_host(frames, trip)


def lanczos(frames: Tensor) -> Tensor:
    """Resize with a Lanczos filter, first the rows and then the columns, and round only once."""
    for _ in range(2):
        taps, weights = (upload(torch.from_numpy(table), frames.device) for table in _lanczos_taps(frames.shape[1]))
        total = torch.zeros((), device=frames.device)
        for tap, weight in zip(taps, weights, strict=True):
            total = total + frames[:, tap] * weight[:, None, None]
        frames = total.transpose(1, 2).contiguous()
    return _bytes(frames)


@cache
def _lanczos_taps(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return [taps, 224] twice: the pixels that each output is drawn from, and their weights."""
    step = 1 / (np.float32(SIDE) / size)
    stretch, centres = max(step, np.float32(1)), (np.arange(SIDE, dtype=np.float32) + 0.5) * step
    taps = np.ceil(centres - 3 * stretch - 0.5) + np.arange(2 * math.ceil(3 * stretch) + 1, dtype=np.float32)[:, None]
    x, pi = np.abs((taps + 0.5 - centres) * (1 / stretch)), np.float32(math.pi)
    sine, third = (np.sin(angle.astype(np.float64)).astype(np.float32) for angle in (pi * x, pi * x / 3))
    weights = np.where(x > 1e-3, 3 * sine * third / (pi * pi * x * x).clip(min=1e-9), 1)
    weights *= (x <= 3) & (taps >= 0) & (taps < size)
    return taps.clip(0, size - 1).astype(np.int64), weights * (1 / weights.sum(0))


@full_precision()
def bicubic(frames: Tensor, size: tuple[int, ...] = (SIDE, SIDE)) -> Tensor:
    resized = torch.nn.functional.interpolate(frames.permute(0, 3, 1, 2).float(), size, mode="bicubic", antialias=True)
    return _bytes(resized.permute(0, 2, 3, 1))


def pillow(frames: Tensor) -> Tensor:
    return resample.resize(frames, SIDE, SIDE, Image.Resampling.BICUBIC)


def pad(frames: Tensor) -> Tensor:
    """Resize without changing the aspect ratio, and fill the rest with black bars."""
    height, width = _size_within(frames, SIDE)
    resized = resample.resize(frames, height, width, Image.Resampling.BILINEAR)
    top, left = (SIDE - height) // 2, (SIDE - width) // 2
    return torch.nn.functional.pad(resized, (0, 0, left, SIDE - width - left, top, SIDE - height - top))


class Letterbox(NamedTuple):
    """LeRobot's resize, which keeps the aspect ratio, does no antialiasing, and gives floats from 0 to 255."""

    side: int = SIDE
    centred: bool = True
    """Whether the black bars lie on both sides of the picture. Otherwise they lie above it or to its left."""

    @full_precision()
    def __call__(self, frames: Tensor) -> Tensor:
        side = self.side
        if frames.shape[1:3] == (side, side):
            return frames.float()
        height, width = _size_within(frames, side)
        resized = torch.nn.functional.interpolate(frames.permute(0, 3, 1, 2).float(), (height, width), mode="bilinear")
        top, left = ((side - length) // 2 if self.centred else side - length for length in (height, width))
        bars = (left, side - width - left, top, side - height - top)
        return torch.nn.functional.pad(resized, bars).permute(0, 2, 3, 1)


def crop(frames: Tensor, area: float) -> Tensor:
    """Keep this share of a 224 px frame's area, at its centre, and stretch that back to 224 px."""
    start = (1 - (side := np.sqrt(np.float32(area)))) / 2
    step = ((start + side) - start) * (SIDE - 1) / (SIDE - 1)
    places = upload(torch.from_numpy(start * (SIDE - 1) + np.arange(SIDE, dtype=np.float32) * step), frames.device)
    low, high, share = places.floor().long(), places.ceil().long().clamp(max=SIDE - 1), places.frac()
    x = frames * (1 / 255)
    x = x[:, :, low] + (x[:, :, high] - x[:, :, low]) * share[:, None]
    x = x[:, low] + (x[:, high] - x[:, low]) * share[:, None, None]
    return (x.clamp(0, 1) * 255.5).to(torch.uint8)


RESIZES: dict[str, Callable[[Tensor], Tensor]] = {
    "jpeg_lanczos": lanczos,
    "bicubic": bicubic,
    "pillow": pillow,
    "pad": pad,
    "lerobot": lambda frames: frames,
}
"""The function for each value of `policy.resize`. `jpeg_lanczos` takes frames that have been through `jpeg`.

LeRobot never rounds its pixels to bytes. So under `lerobot` a decision keeps its frames as they came, and the network
resizes them with a `Letterbox`.
"""


def _size_within(frames: Tensor, side: int) -> tuple[int, int]:
    """Return the height and the width at which the frames' longer side is `side`."""
    height, width = frames.shape[1:3]
    ratio = max(height, width) / side
    return max(1, int(height / ratio)), max(1, int(width / ratio))


def _bytes(frames: Tensor) -> Tensor:
    return frames.round().clamp(0, 255).to(torch.uint8).contiguous()
