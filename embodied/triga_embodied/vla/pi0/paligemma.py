"""π0's prefix: SigLIP and a Gemma read the frames and the prompt once, for every denoising step to attend to."""

from typing import Any

import torch
from torch import Tensor, nn

from triga_embodied.vla.nn.decoder import Decoder, KVCache
from triga_embodied.vla.nn.linear import Linear, container
from triga_embodied.vla.nn.vision import SiglipTower
from triga_embodied.vla.pi0.sizes import Pi0Sizes
from triga_embodied.vla.robot import images, prompts
from triga_embodied.vla.sizes import PATCHES


class PaliGemma(nn.Module):
    """π0's vision-language prefix.

    Empty camera slots and padding change no action, and so are left out, unless `padded_to` says how long the text is
    to be. RLinf's value head for π0.5 averages over that padding.
    """

    image_slots = 3
    """The number of cameras that openpi pads to."""

    def __init__(self, size: Pi0Sizes, *, output: bool, padded_to: int | None) -> None:
        super().__init__()
        self._width, self._output, self.padded_to = size.prefix.width, output, padded_to
        self.model: Any = container(
            vision_tower=container(vision_model=SiglipTower(size.siglip)),
            multi_modal_projector=container(linear=Linear(size.siglip.width, self._width)),
            language_model=Decoder(size.prefix, "gemma", output=output, reads_padding=bool(padded_to)),
        )
        self.lm_head: Any = container(weight=torch.empty(size.vocabulary, self._width))
        """The token embeddings. They are tied to the output layer, and stored under its name."""

    def encode_images(self, frames: Tensor) -> Tensor:
        """Run the vision tower, and return [decisions, cameras x patches, features]."""
        if self.padded_to:
            empty = frames.new_zeros(len(frames), self.image_slots - frames.shape[1], *frames.shape[2:])
            frames = torch.cat([frames, empty], 1)
        pixels = images.Letterbox()(frames.flatten(0, 1))
        features = self.model.vision_tower.vision_model(pixels / 255 * 2 - 1)
        return features.unflatten(0, frames.shape[:2]).flatten(1, 2)

    def forward(
        self, frames: Tensor, prompt: prompts.Padded, image_features: Tensor | None = None
    ) -> tuple[KVCache, Tensor | None]:
        """Return the prefix's keys and values, and with `output` also its mean hidden state."""
        features = self.encode_images(frames) if image_features is None else image_features
        image_tokens = self.model.multi_modal_projector.linear(features)
        ids, text_valid = prompt
        text_tokens = nn.functional.embedding(ids, self.lm_head.weight).float() * self._width**0.5
        has_camera = torch.arange(image_tokens.shape[1], device=ids.device) < frames.shape[1] * PATCHES
        valid = None if text_valid is None else torch.cat([has_camera.expand(len(ids), -1), text_valid], 1)
        hidden, context = self.model.language_model(torch.cat([image_tokens.float(), text_tokens], 1), valid, keep=True)
        if not self._output:
            return context, None
        if valid is None or text_valid is None:
            return context, hidden.mean(1)
        counted_text = torch.ones_like(text_valid) if self.padded_to else text_valid
        counted = torch.cat([valid[:, : len(has_camera)], counted_text], 1)[..., None]
        return context, (hidden * counted).sum(1) / counted.sum(1)
