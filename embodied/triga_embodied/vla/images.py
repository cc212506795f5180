"""How published pipelines bring a frame to 224 px. Each maps [frames, height, width, 3] bytes to bytes."""

import io
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triga.device import full_precision
from triga_embodied.vla.sizes import SIDE


def jpeg(frames: Tensor) -> Tensor:
    """There and back, as TensorFlow does it. Pillow's own decoder lacks its fast transform, and is a level off."""
    import simplejpeg

    def trip(image: Image.Image) -> np.ndarray:
        image.save(encoded := io.BytesIO(), "JPEG", quality=95, subsampling="4:2:0")
        return simplejpeg.decode_jpeg(encoded.getvalue(), fastdct=True, fastupsample=False)

    return _on_host(frames, trip)


def lanczos(frames: Tensor) -> Tensor:
    """Rounded once, after both axes."""
    rows, columns = (_lanczos_weights(size).to(frames.device) for size in frames.shape[1:3])
    return _bytes((rows @ frames.permute(0, 3, 1, 2).double() @ columns.T).permute(0, 2, 3, 1))


@cache
def _lanczos_weights(size: int) -> Tensor:
    step = size / SIDE
    inputs, outputs = (torch.arange(count, dtype=torch.float64) + 0.5 for count in (size, SIDE))
    distance = (inputs - outputs[:, None] * step) / max(step, 1)
    weights = distance.sinc() * (distance / 3).sinc() * (distance.abs() < 3)
    return weights / weights.sum(1, keepdim=True)


@full_precision()
def bicubic(frames: Tensor, size: tuple[int, ...] = (SIDE, SIDE)) -> Tensor:
    resized = torch.nn.functional.interpolate(frames.permute(0, 3, 1, 2).float(), size, mode="bicubic", antialias=True)
    return _bytes(resized.permute(0, 2, 3, 1))


def pillow(frames: Tensor) -> Tensor:
    return _on_host(frames, lambda image: np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)))


def pad(frames: Tensor) -> Tensor:
    """Keeps the aspect ratio, between black bars."""

    def fit(image: Image.Image) -> np.ndarray:
        width, height = (max(1, int(side / (max(image.size) / SIDE))) for side in image.size)
        canvas, resized = Image.new("RGB", (SIDE, SIDE)), image.resize((width, height), Image.Resampling.BILINEAR)
        canvas.paste(resized, ((SIDE - width) // 2, (SIDE - height) // 2))
        return np.asarray(canvas)

    return _on_host(frames, fit)


def crop(frames: Tensor, area: float) -> Tensor:
    """The centre of a 224 px frame, stretched back. In TensorFlow's order and in float32, which decide the floor."""
    start = (1 - (side := torch.tensor(area, device=frames.device).sqrt())) / 2
    step = ((start + side) - start) * (SIDE - 1) / (SIDE - 1)
    places = start * (SIDE - 1) + torch.arange(SIDE, device=frames.device) * step
    low, high, share = places.floor().long(), places.ceil().long().clamp(max=SIDE - 1), places.frac()
    x = frames * (1 / 255)
    x = x[:, :, low] + (x[:, :, high] - x[:, :, low]) * share[:, None]
    x = x[:, low] + (x[:, high] - x[:, low]) * share[:, None, None]
    return (x.clamp(0, 1) * 255.5).to(torch.uint8)


RESIZES: dict[str, Callable[[Tensor], Tensor]] = {
    "jpeg_lanczos": lambda frames: lanczos(jpeg(frames)),
    "bicubic": bicubic,
    "pillow": pillow,
    "pad": pad,
}


def _bytes(frames: Tensor) -> Tensor:
    return frames.round().clamp(0, 255).to(torch.uint8).contiguous()


def _on_host(frames: Tensor, change: Callable[[Image.Image], np.ndarray]) -> Tensor:
    changed = [change(Image.fromarray(frame)) for frame in frames.cpu().numpy()]
    return torch.from_numpy(np.stack(changed)).to(frames.device)
