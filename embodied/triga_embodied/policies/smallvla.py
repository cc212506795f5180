"""A vision-language-action policy small enough for a laptop.

A frozen sentence encoder reads the instruction, which scales and shifts a small convolutional network's channels
(FiLM). A spatial softmax turns those into keypoints, and a perceptron turns keypoints and proprioception into a chunk.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from triga import UserError, pretrained
from triga.capabilities import KeepsStatistics
from triga.ragged import Columns, Ragged
from triga_embodied.config import SmallVLAConfig
from triga_embodied.layers import Standardize, perceptron
from triga_embodied.small.policy import SmallPolicy
from triga_embodied.validation import warn_of_unread_cameras
from triga_envs import Spec
from triga_envs.adapters.cameras import in_reading_order

_CHANNELS = 32
_LONGEST_WAVE = 0.4
"""In metres."""


class SentenceEncoder:
    """A frozen encoder of instructions.

    Mean-pooled embeddings, each computed once and alone, so that none depends on its batch.

    It is not a module: it stays on the CPU in float32, and out of checkpoints.
    """

    def __init__(self, path: str) -> None:
        self._tokenizer = pretrained.load(AutoTokenizer, "policy.path", path)
        self._model = pretrained.load(AutoModel, "policy.path", path, dtype=torch.float32).eval()
        self._known: dict[bytes, Tensor] = {}
        self.features: int = self._model.config.hidden_size

    def __call__(self, instructions: Ragged) -> Tensor:
        rows = [self._embed(bytes(row)) for row in instructions.tuples()]
        return torch.stack(rows).to(instructions.values.device)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _embed(self, text: bytes) -> Tensor:
        if text not in self._known:
            tokens = self._tokenizer(text.decode(), truncation=True, return_tensors="pt")
            self._known[text] = nn.functional.normalize(self._model(**tokens).last_hidden_state.mean(1))[0]
        return self._known[text]


class SmallVLA(SmallPolicy, KeepsStatistics):
    """The small policy that reads frames, the robot's state and an instruction."""

    def __init__(self, config: SmallVLAConfig, spec: Spec, *, critic: bool) -> None:
        (proprioception,) = spec.shapes.get("state", (1,))
        if config.position_octaves and proprioception < 3:
            raise UserError(f"policy.position_octaves needs a position in `state`, and {spec.tasks[0]} gives none.")
        features = 2 * config.keypoints * config.cameras + proprioception
        features += config.instruction_features + 6 * config.position_octaves
        super().__init__(config, spec, features)
        if "image" not in spec.shapes:
            raise UserError(f"policy=smallvla needs an `image`, and {spec.tasks[0]} gives only {list(spec.shapes)}.")
        self._cameras = in_reading_order(spec.shapes)[: config.cameras]
        if len(self._cameras) < config.cameras:
            raise UserError(f"policy.cameras={config.cameras}, but {spec.tasks[0]} gives only {self._cameras}.")
        self.reads = [key for key in spec.shapes if key in (*self._cameras, "state", "instruction")]
        warn_of_unread_cameras(config.name, spec, self.reads)
        self.sentence_encoder = SentenceEncoder(config.path)
        self.standardize_sentence = Standardize(self.sentence_encoder.features)
        self.standardize_state = Standardize(proprioception)
        # The image encoder, which all cameras share. Stored checkpoints have its weights under this name.
        self.see = nn.Sequential(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, _CHANNELS, 4, 2, 1))
        self.film = nn.Linear(self.sentence_encoder.features, 2 * _CHANNELS)
        self.heatmaps = nn.Conv2d(_CHANNELS, config.keypoints, 1)
        told = config.instruction_features
        self.instruction = nn.Linear(self.sentence_encoder.features, told) if told else None
        self._octaves = config.position_octaves
        self.actor = self._actor(lambda: perceptron(features, config.width, self.outputs, nn.SiLU, gain=0.01))
        self.value_head = perceptron(features, config.width, spec.chunk, nn.SiLU, gain=0) if critic else None

    def prepare(self, obs: Columns) -> Columns:
        """Embed the instruction. Zeros stand in for a state or an instruction that the environment does not give."""
        image = obs["image"]
        nothing = partial(torch.zeros, len(image), device=image.device)
        state = obs["state"].float() if "state" in obs else nothing(1)
        sentence = (
            self.sentence_encoder(obs["instruction"])
            if "instruction" in obs
            else nothing(self.sentence_encoder.features)
        )
        return {**{camera: obs[camera] for camera in self._cameras}, "state": state, "sentence": sentence}

    def predict(self, inputs: Columns) -> tuple[Tensor, Tensor | None]:
        channels = [self.see(inputs[camera].permute(0, 3, 1, 2) / 64 - 2) for camera in self._cameras]
        sentence = self.standardize_sentence(inputs["sentence"]) * self.sentence_encoder.features**-0.25
        scale, shift = self.film(sentence)[..., None, None].chunk(2, dim=1)
        keypoints = [2 * _spatial_softmax(self.heatmaps((each * (1 + scale) + shift).relu())) for each in channels]
        parts = [*keypoints, self.standardize_state(inputs["state"]), _waves(inputs["state"][:, :3], self._octaves)]
        if self.instruction is not None:
            parts.append(self.instruction(sentence).tanh().float())
        features = torch.cat(parts, dim=1)
        # Detached, so that the critic's errors cannot disturb what the policy sees.
        return self.actor(features), None if self.value_head is None else self.value_head(features.detach())

    def adapt(self, inputs: Columns) -> None:
        self._head.adapt(inputs)
        if self.standardize_state.count == 0:  # once: later changes would move a policy that is already precise
            self.standardize_state.update(inputs["state"])
            self.standardize_sentence.update(inputs["sentence"])


def _waves(position: Tensor, octaves: int) -> Tensor:
    """Return the sine and the cosine of each coordinate, in each octave."""
    frequencies = 2 * math.pi / _LONGEST_WAVE * 2 ** torch.arange(octaves, device=position.device)
    angles = (position[..., None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def _spatial_softmax(heatmaps: Tensor) -> Tensor:
    """Turn [batch, keypoints, height, width] heat maps into [batch, 2 * keypoints] expected positions in [-1, 1]."""
    weights = heatmaps.float().flatten(2).softmax(2).view_as(heatmaps)
    rows, columns = (torch.linspace(-1, 1, side, device=heatmaps.device) for side in heatmaps.shape[2:])
    return torch.cat([(weights.sum(3) * rows).sum(2), (weights.sum(2) * columns).sum(2)], dim=1)
