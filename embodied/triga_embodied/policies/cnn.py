"""The usual baseline from pixels: DQN's convolutional network for each camera, which actor and critic share."""

import torch
from torch import Tensor, nn

from triga import UserError
from triga.capabilities import KeepsStatistics
from triga.ragged import Columns
from triga_embodied.config import CNNConfig
from triga_embodied.layers import Standardize
from triga_embodied.small.policy import SmallPolicy
from triga_embodied.validation import warn_of_unread_cameras
from triga_envs import Spec
from triga_envs.adapters.cameras import depth_key, in_reading_order

_FEATURES = 256
"""What each camera and the state are encoded into."""
_FIRST_CONVOLUTIONS = ((8, 4), (4, 2))
"""The kernel size and the stride of the first layers. Any further ones have 3 and 1."""
_FARTHEST_METRES = 10.0
"""Depths are cut off here, since a simulator may give the sky any distance."""


class CNN(SmallPolicy, KeepsStatistics):
    """The small policy that reads frames with convolutions, beside the robot's state.

    A camera's depth map, if the environment gives one, is a fourth channel of its frame. No instruction is read.
    """

    def __init__(self, config: CNNConfig, spec: Spec, *, critic: bool) -> None:
        cameras = in_reading_order(spec.shapes)[: config.cameras]
        if len(cameras) < (config.cameras or 1):
            raise UserError(
                f"policy=cnn needs {config.cameras or 1} or more cameras, and {spec.tasks[0]} gives {cameras}."
            )
        features = _FEATURES * (len(cameras) + ("state" in spec.shapes))
        super().__init__(config, spec, features)
        self._depths = {camera: depth_key(camera) for camera in cameras if depth_key(camera) in spec.shapes}
        self.reads: list[str] = [key for key in spec.shapes if key in (*cameras, *self._depths.values(), "state")]
        warn_of_unread_cameras(config.name, spec, self.reads)
        self.cameras = nn.ModuleDict(
            {name: _encoder(spec.shapes[name], name in self._depths, config.channels) for name in cameras}
        )
        if "state" in spec.shapes:
            (proprioception,) = spec.shapes["state"]
            self.standardize = Standardize(proprioception)
            self.state_encoder = nn.Linear(proprioception, _FEATURES)
        self.actor = self._actor(lambda: _head(features, config.width, self.outputs, gain=0.01))
        self.value_head = _head(features, config.width, spec.chunk, gain=0) if critic else None

    def prepare(self, obs: Columns) -> Columns:
        return {key: obs[key] if key in self.cameras else obs[key].float() for key in self.reads}

    def predict(self, inputs: Columns) -> tuple[Tensor, Tensor | None]:
        parts = [encoder(self._pixels(inputs, camera)) for camera, encoder in self.cameras.items()]
        if "state" in self.reads:
            parts.append(self.state_encoder(self.standardize(inputs["state"])))
        features = torch.cat(parts, 1)
        return self.actor(features), None if self.value_head is None else self.value_head(features)

    def adapt(self, inputs: Columns) -> None:
        self._head.adapt(inputs)
        if "state" in self.reads:
            self.standardize.update(inputs["state"])

    def _pixels(self, inputs: Columns, camera: str) -> Tensor:
        """Return a camera's [decisions, channels, height, width] colours, centred on 0, and any depth in metres."""
        pixels = inputs[camera] / 255 - 0.5
        if camera in self._depths:
            pixels = torch.cat([pixels, inputs[self._depths[camera]].clamp(0, _FARTHEST_METRES)], 3)
        return pixels.permute(0, 3, 1, 2)


def _encoder(frame_shape: tuple[int, ...], has_depth: bool, channels: list[int]) -> nn.Sequential:
    height, width, inputs = frame_shape
    inputs += 1 if has_depth else 0
    layers = nn.Sequential()
    for index, outputs in enumerate(channels):
        kernel, stride = _FIRST_CONVOLUTIONS[index] if index < len(_FIRST_CONVOLUTIONS) else (3, 1)
        if min(height, width) < kernel:
            raise UserError(
                f"frames of {frame_shape[0]} x {frame_shape[1]} pixels are too small for {len(channels)} convolutions. "
                "Render larger ones, or shorten policy.channels."
            )
        layers.extend([nn.Conv2d(inputs, outputs, kernel, stride), nn.ReLU()])
        height, width = ((side - kernel) // stride + 1 for side in (height, width))
        inputs = outputs
    return layers.extend([nn.Flatten(), nn.Linear(inputs * height * width, _FEATURES), nn.ReLU()])


def _head(inputs: int, width: int, outputs: int, gain: float) -> nn.Sequential:
    hidden, last = nn.Linear(inputs, width), nn.Linear(width, outputs)
    for layer, scale in ((hidden, 2**0.5), (last, gain)):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(hidden, nn.ReLU(), last)
