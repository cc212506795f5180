"""The random changes that each family's authors make to frames in fine-tuning.

Frames are [decisions, cameras, height, width, 3] bytes, and every draw comes from a decision's key.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from triga import seeds

_DRAWS = 6


def openvla(frames: Tensor, keys: Tensor) -> Tensor:
    """Crop 90% of the area. Shift the brightness by up to 0.2 and the hue by 0.05, and scale contrast and saturation
    by up to 20%."""
    pixels, (x, y, brightness, contrast, saturation, hue) = _begin(frames, keys)
    pixels = _crop_and_rotate(pixels, math.sqrt(0.9), x, y, torch.zeros_like(x))
    pixels = (pixels + 0.2 * brightness).clamp(0, 1)
    pixels = _blend(pixels.mean((1, 2), keepdim=True), pixels, 1 + 0.2 * contrast)
    pixels = _blend(pixels.amax(3, keepdim=True), pixels, 1 + 0.2 * saturation)  # HSV's saturation, as in TensorFlow
    return _end(_shift_hue(pixels, 0.05 * hue), frames)


def openpi(frames: Tensor, keys: Tensor) -> Tensor:
    """Crop the main camera to 95% of each side, and rotate it by up to 5°. For every camera, scale brightness by up to
    30%, contrast by 40% and saturation by 50%."""
    pixels, (x, y, angle, brightness, contrast, saturation) = _begin(frames, keys)
    main = slice(None, None, frames.shape[1])
    pixels[main] = _crop_and_rotate(pixels[main], 0.95, x[main], y[main], math.radians(5) * angle[main])
    pixels = pixels * (1 + 0.3 * brightness)
    pixels = _blend(pixels.mean((1, 2, 3), keepdim=True), pixels, 1 + 0.4 * contrast)
    return _end(_blend(pixels.mean(3, keepdim=True), pixels, 1 + 0.5 * saturation), frames)


AUGMENTATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"openvla": openvla, "openpi": openpi}
"""The function for each value of `policy.augment`."""


def _begin(frames: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return [frames, height, width, 3] pixels from 0 to 1, and [draws, frames, 1, 1, 1] numbers from -1 to 1."""
    uniform = seeds.uniform(seeds.key(keys, seeds.SeedStream.AUGMENT), frames.shape[1] * _DRAWS).float()
    return frames.flatten(0, 1) / 255, (2 * uniform - 1).reshape(-1, _DRAWS).T[..., None, None, None]


def _end(pixels: Tensor, like: Tensor) -> Tensor:
    return (255 * pixels).round().to(torch.uint8).reshape(like.shape)


def _crop_and_rotate(pixels: Tensor, side: float, x: Tensor, y: Tensor, angle: Tensor) -> Tensor:
    """Stretch a window of this share of each side over the frame. `x` and `y` move it from one edge to the other."""
    cos, sin = side * angle.flatten().cos(), side * angle.flatten().sin()
    rows = [cos, -sin, (1 - side) * x.flatten(), sin, cos, (1 - side) * y.flatten()]
    planes = pixels.permute(0, 3, 1, 2)
    with torch.autocast(pixels.device.type, enabled=False):  # In 16 bits, the grid would be off by a pixel.
        grid = functional.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(planes.shape), align_corners=True)
        return functional.grid_sample(planes, grid, align_corners=True).permute(0, 2, 3, 1)


def _blend(anchor: Tensor, pixels: Tensor, factor: Tensor) -> Tensor:
    return (anchor + factor * (pixels - anchor)).clamp(0, 1)


def _shift_hue(pixels: Tensor, turns: Tensor) -> Tensor:
    """Turn each pixel's hue by this share of the colour circle, and keep its HSV saturation and value."""
    value, brightest = pixels.max(3, keepdim=True)
    chroma = value - pixels.amin(3, keepdim=True)
    following, preceding = (pixels.gather(3, (brightest + offset) % 3) for offset in (1, 2))
    sixths = 2 * brightest + (following - preceding) / chroma.clamp(min=1e-8) + 6 * turns
    place = (sixths + torch.arange(5, 0, -2, device=pixels.device)) % 6
    return value - chroma * torch.minimum(place, 4 - place).clamp(0, 1)
