"""SmolVLA's prefix: a SmolVLM2 reads the frames and the prompt once, and then the robot's state."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from triga_embodied.vla.nn.decoder import Decoder, KVCache
from triga_embodied.vla.nn.linear import Linear, container
from triga_embodied.vla.nn.vision import SiglipTower, pixel_shuffle
from triga_embodied.vla.robot import prompts
from triga_embodied.vla.robot.images import Letterbox
from triga_embodied.vla.smolvla.sizes import SmolVLASizes


class SmolVLM(nn.Module):
    """SmolVLA's prefix: a vision tower, and the first layers of SmolVLM2's language model.

    The frames' and the prompt's tokens all attend to each other. None of them attends to the state's token.
    """

    def __init__(self, size: SmolVLASizes) -> None:
        super().__init__()
        self._size, width = size, size.language.width
        self.letterbox = Letterbox(size.side, centred=False)
        text_model: Any = Decoder(size.language, "llama", output=False)
        text_model.embed_tokens = container(weight=torch.empty(size.vocabulary, width))
        projection = Linear(size.siglip.width * size.shuffle_factor**2, width, bias=False)
        self.model: Any = container(
            vision_model=SiglipTower(size.siglip, size.tower_side, size.patch),
            connector=container(modality_projection=container(proj=projection)),
            text_model=text_model,
        )
        self.lm_head = container(weight=torch.empty(size.vocabulary, width))
        self.unused = ["lm_head"]

    def encode_images(self, frames: Tensor) -> Tensor:
        """Run the vision tower, and return [decisions, cameras x tokens, features]."""
        features = self.model.vision_model(self.letterbox(frames.flatten(0, 1)) / 255 * 2 - 1)
        tokens = pixel_shuffle(features, self._size.side // self._size.patch, self._size.shuffle_factor)
        return tokens.unflatten(0, frames.shape[:2]).flatten(1, 2)

    def forward(self, frames: Tensor, prompt: prompts.Padded, image_features: Tensor | None = None) -> KVCache:
        """Return the keys and values of the frames and the prompt."""
        features = self.encode_images(frames) if image_features is None else image_features
        image_tokens = self.model.connector.modality_projection.proj(features).float()
        text_tokens = embedding(prompt.values, self.model.text_model.embed_tokens.weight).float()
        tokens = torch.cat([image_tokens, text_tokens], 1) * self._size.language.width**0.5
        valid = None if prompt.valid is None else pad(prompt.valid, (image_tokens.shape[1], 0), value=True)
        _, cache = self.model.text_model(tokens, valid, keep=True)
        return cache

    def append(self, prefix: KVCache, token: Tensor) -> KVCache:
        """Return the prefix with the keys and values of one more [decisions, width] token."""
        _, added = self.model.text_model(token[:, None], past=prefix, keep=True)
        return KVCache(added.valid, [torch.cat(pair, 1) for pair in zip(prefix.layers, added.layers, strict=True)])
