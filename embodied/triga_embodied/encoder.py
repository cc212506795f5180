"""An encoder of any mix of frames and vectors, for SAC's critics and DSRL's actor."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from triga.capabilities import CriticEncoder
from triga.ragged import Column, Columns, Ragged
from triga_embodied.layers import Standardize

SIDE = 64
"""Larger frames are shrunk to this."""
_CAMERA_FEATURES = 50


class ObservationEncoder(CriticEncoder):
    """A network that turns any mix of frames and vectors into features.

    Each camera has three convolutions of its own, and the vectors are standardised. `example` has a row of each.
    """

    def __init__(self, example: Columns) -> None:
        super().__init__()
        dense = {name: column for name, column in sorted(example.items()) if isinstance(column, Tensor)}
        frames = {name: column for name, column in dense.items() if _is_picture(name, column)}
        self._vectors = [name for name in dense if name not in frames]
        numbers = sum(dense[name][0].numel() for name in self._vectors)
        self._shapes = {name: column.shape[1:] for name, column in frames.items()}
        self.cameras = nn.ModuleDict(
            {name: _camera(shrunk(column, column.shape[1:])) for name, column in frames.items()}
        )
        self.standardize = Standardize(numbers)
        self.features = numbers + _CAMERA_FEATURES * len(frames)

    def forward(self, inputs: Columns) -> Tensor:
        frames = {name: shrunk(inputs[name], shape).permute(0, 3, 1, 2) for name, shape in self._shapes.items()}
        parts = [
            self.cameras[name](each if name.endswith("depth") else each / 255 - 0.5) for name, each in frames.items()
        ]
        if self._vectors:
            parts.append(self.standardize(self._joined(inputs)))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def adapt(self, inputs: Columns) -> None:
        if self._vectors:
            self.standardize.update(self._joined(inputs))

    def _joined(self, inputs: Columns) -> Tensor:
        return torch.cat([inputs[name][..., None].flatten(1).float() for name in self._vectors], 1)


def encoder_of(shapes: Mapping[str, tuple[int, ...]], reads: Sequence[str] | None) -> ObservationEncoder:
    """Build one for these observations, as an environment gives them."""
    return ObservationEncoder(blank_observation({name: shapes[name] for name in reads or shapes}, torch.device("cpu")))


def _is_picture(name: str, column: Tensor) -> bool:
    return column.dim() == 4 and (column.dtype == torch.uint8 or name.endswith("depth"))


def shrunk(frames: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize [rows, height, width, channels] frames to the sides of `shape`, but to none that is longer than `SIDE`."""
    sides = [min(side, SIDE) for side in shape[:2]]
    if frames.shape[3] == 1 and frames.is_floating_point():  # A depth map is not rounded to bytes.
        return interpolate(frames.permute(0, 3, 1, 2), sides, mode="area").permute(0, 2, 3, 1)
    if sides == list(frames.shape[1:3]):
        return frames.to(torch.uint8)
    return interpolate(frames.permute(0, 3, 1, 2).float(), sides, mode="area").round().byte().permute(0, 2, 3, 1)


def _camera(example: Tensor) -> nn.Sequential:
    convolutions = nn.Sequential()
    for inputs, outputs in ((example.shape[3], 16), (16, 32), (32, 32)):
        convolutions.extend([nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.ReLU()])
    size = convolutions(example.permute(0, 3, 1, 2).float().cpu())[0].numel()
    head = (nn.Flatten(), nn.Linear(size, _CAMERA_FEATURES), nn.LayerNorm(_CAMERA_FEATURES), nn.Tanh())
    return convolutions.extend(head)


def blank_observation(shapes: Mapping[str, tuple[int, ...]], device: torch.device) -> Columns:
    """Return one row of each observation: a black frame, a state of zeros, or a short text."""

    def column(name: str, shape: tuple[int, ...]) -> Column:
        if not shape:
            return Ragged.of(torch.tensor([*b"task"], dtype=torch.uint8), torch.tensor([4])).to(device)
        return torch.zeros(1, *shape, dtype=torch.uint8 if name.endswith("image") else torch.float32, device=device)

    return {name: column(name, shape) for name, shape in shapes.items()}
