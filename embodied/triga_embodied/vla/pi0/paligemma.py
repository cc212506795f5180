"""π0's prefix: SigLIP and a Gemma read the frames and the prompt once, for every denoising step to attend to."""

from typing import Any

import torch
from torch import Tensor, nn

from triga.ragged import Columns
from triga_embodied.vla.nn.decoder import Decoder, KVCache
from triga_embodied.vla.nn.linear import Linear, container
from triga_embodied.vla.nn.vision import SiglipTower
from triga_embodied.vla.robot import prompts
from triga_embodied.vla.sizes import PATCHES, Pi0Sizes

_SLOTS = 3


class PaliGemma(nn.Module):
    """π0's vision-language prefix.

    Empty camera slots and padding change no action, and so are left out, unless `padded_to` says how long the text is
    to be. RLinf's value head for π0.5 averages over that padding.
    """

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
        """[decisions, cameras x patches, features]."""
        if self.padded_to:
            frames = torch.cat([frames, frames.new_zeros(len(frames), _SLOTS - frames.shape[1], *frames.shape[2:])], 1)
        features = self.model.vision_tower.vision_model(frames.flatten(0, 1) / 255 * 2 - 1)
        return features.unflatten(0, frames.shape[:2]).flatten(1, 2)

    def forward(self, inputs: Columns) -> tuple[KVCache, Tensor | None]:
        """Return the prefix's keys and values, and with `output` also its mean hidden state."""
        seen = self.model.multi_modal_projector.linear(
            inputs["features"] if "features" in inputs else self.encode_images(inputs["frames"])
        )
        ids, written = prompts.pad(inputs["prompt"], seen.device, width=self.padded_to)
        words = nn.functional.embedding(ids, self.lm_head.weight).float() * self._width**0.5
        filled = torch.arange(seen.shape[1], device=ids.device) < inputs["frames"].shape[1] * PATCHES
        valid = None if written is None else torch.cat([filled.expand(len(ids), -1), written], 1)
        hidden, context = self.model.language_model(torch.cat([seen.float(), words], 1), valid, keep=True)
        if not self._output:
            return context, None
        if valid is None or written is None:
            return context, hidden.mean(1)
        counted = torch.cat([valid[:, : len(filled)], written | bool(self.padded_to)], 1)[..., None]
        return context, (hidden * counted).sum(1) / counted.sum(1)
