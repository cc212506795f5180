"""Pillow's resize of [frames, height, width, 3] bytes, on any device, with the same bytes as Pillow gives.

Pillow resizes one side and then the other, in fixed point, and rounds to bytes after each. Integers do the same.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triga.device import upload

Passes = tuple[tuple[int, int], ...]
"""Each dimension of the frames with its new size, in the order in which they are resized."""

_FRACTION_BITS = 22


def resize(frames: Tensor, height: int, width: int, method: Image.Resampling) -> Tensor:
    """Resize frames as Pillow does. `method` is bilinear or bicubic. On a CPU, Pillow itself is the faster."""
    if frames.device.type == "cpu":
        return on_host(frames, lambda image: np.asarray(image.resize((width, height), method)))
    return resize_with_torch(frames, height, width, method)


def resize_with_torch(frames: Tensor, height: int, width: int, method: Image.Resampling) -> Tensor:
    return _resize_in_passes(frames, _passes(*frames.shape[1:3], height, width, method), method)


@cache
def _passes(height: int, width: int, new_height: int, new_width: int, method: Image.Resampling) -> Passes:
    """Find which side Pillow resizes first.

    The order changes the rounding, and Pillow's depends on its version and on the shape. So Pillow is asked.
    """
    noise = np.random.default_rng(0).integers(0, 256, (1, height, width, 3), dtype=np.uint8)
    across_first = ((2, new_width), (1, new_height))
    expected = resize(torch.from_numpy(noise), new_height, new_width, method)
    matches = np.array_equal(_resize_in_passes(torch.from_numpy(noise), across_first, method), expected)
    return across_first if matches else across_first[::-1]


def _resize_in_passes(frames: Tensor, passes: Passes, method: Image.Resampling) -> Tensor:
    for dim, size in passes:
        if frames.shape[dim] == size:
            continue
        taps, weights = _taps(frames.shape[dim], size, method, frames.device)
        total: Tensor | int = 1 << (_FRACTION_BITS - 1)  # a half, so that the shift rounds to the nearest
        for tap, weight in zip(taps, weights, strict=True):
            along_dim = weight.view(size, *[1] * (3 - dim))
            total = total + frames.index_select(dim, tap) * along_dim
        frames = (torch.as_tensor(total) >> _FRACTION_BITS).clamp(0, 255).to(torch.uint8)
    return frames


def on_host(frames: Tensor, change: Callable[[Image.Image], np.ndarray]) -> Tensor:
    """Apply a function to each frame, in as many threads as torch has."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        changed = list(threads.map(change, map(Image.fromarray, frames.cpu().numpy())))
    return upload(torch.from_numpy(np.stack(changed)), frames.device)


def _bilinear(distance: np.ndarray) -> np.ndarray:
    return np.maximum(0, 1 - distance)


def _bicubic(distance: np.ndarray) -> np.ndarray:
    """This is Keys' cubic, with a = -0.5."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


_KERNELS = {Image.Resampling.BILINEAR: (_bilinear, 1), Image.Resampling.BICUBIC: (_bicubic, 2)}
"""Each resampling kernel, with the distance at which it ends."""


@cache
def _taps(before: int, after: int, method: Image.Resampling, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return [taps, after] twice: the pixels that each output is drawn from, and their weights in fixed point."""
    kernel, reach = _KERNELS[method]
    step = before / after
    stretch = max(step, 1.0)  # When shrinking, the kernel widens to cover every pixel.
    centres = (np.arange(after) + 0.5) * step
    first = (centres - reach * stretch + 0.5).astype(np.int64).clip(min=0)
    end = (centres + reach * stretch + 0.5).astype(np.int64).clip(max=before)
    taps = first + np.arange(2 * math.ceil(reach * stretch) + 1)[:, None]
    weights = kernel(np.abs((taps - centres + 0.5) * (1 / stretch))) * (taps < end)
    scaled = weights / weights.sum(0) * (1 << _FRACTION_BITS)
    fixed_point = (scaled + np.copysign(0.5, scaled)).astype(np.int32)
    used = fixed_point.any(1)
    tables = taps.clip(max=before - 1)[used], fixed_point[used]
    return upload(torch.from_numpy(tables[0]), device), upload(torch.from_numpy(tables[1]), device)
