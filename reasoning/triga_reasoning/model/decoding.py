"""Stepping a model that `FixedCacheDecoder` cannot serve through its completions, on transformers' own cache.

transformers' `generate` would read a group's prompt once for each completion, and gives no critic's values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from triga.device import upload
from triga_reasoning.model.packing import Ids
from triga_reasoning.model.protocol import LanguageModel


class UncachedDecoder:
    """A decoder that reads each whole sequence again for each token, for models whose state is not a transformers
    cache.
    """

    def __init__(self, policy: LanguageModel, prompts: Sequence[Ids]) -> None:
        self._policy, self._sequences = policy, prompts

    def predict(self) -> tuple[Tensor, Tensor | None]:
        logits, values, row = self._policy.predict(self._sequences, [(0,)] * len(self._sequences))
        return logits[row], None if values is None else values[row]

    def extend(self, rows: Tensor, tokens: Tensor) -> None:
        """Keep only `rows`, each with one more token."""
        self._sequences = [
            (*self._sequences[row], token) for row, token in zip(rows.tolist(), tokens.tolist(), strict=True)
        ]


class CachedDecoder:
    """A decoder that reads each distinct prompt once, and then a token at a time."""

    def __init__(self, policy: LanguageModel, prompts: Sequence[Ids], images: Sequence[Tensor]) -> None:
        self._policy, device = policy, policy.model.device
        pictures = [row.cpu().numpy().tobytes() for row in images] or [b""] * len(prompts)
        asked = list(zip(prompts, pictures, strict=True))
        distinct = {question: row for row, question in enumerate(dict.fromkeys(asked))}
        rows = [torch.tensor([(token, 1) for token in prompt]) for prompt, _ in distinct]
        self._ids, self._mask = upload(pad_sequence(rows, batch_first=True, padding_side="left"), device).unbind(2)
        self._cache: Any = None
        seen = [images[asked.index(question)] for question in distinct] if images else []
        self._options = policy.vision_inputs(self._ids, self._mask, seen)
        self._options.setdefault("position_ids", (self._mask.cumsum(1) - 1).clamp(min=0))
        # For each live sequence, its row in the cache. Until the first token, a group shares one.
        self._row = upload(torch.tensor([distinct[question] for question in asked]), device)

    def predict(self) -> tuple[Tensor, Tensor | None]:
        count, width = self._ids.shape
        last = torch.arange(1, count + 1, device=self._ids.device) * width - 1
        options = {"attention_mask": self._mask, "past_key_values": self._cache}
        logits, values, self._cache = self._policy.run(last, self._ids, True, **options, **self._options)
        if len(self._row) == count:
            return logits, values
        return logits[self._row], None if values is None else values[self._row]

    def extend(self, rows: Tensor, tokens: Tensor) -> None:
        kept = self._row[rows]
        if not len(kept) == len(self._row) == len(self._mask):
            self._cache.reorder_cache(kept)
        self._ids, self._mask = tokens[:, None], nn.functional.pad(self._mask[kept], (0, 1), value=1)
        # Positions may have an axis for each of an image's. Text goes on from the furthest along any.
        positions = self._options["position_ids"]
        self._options = {"position_ids": positions.view(-1, *positions.shape[-2:]).amax((0, 2))[kept, None] + 1}
        self._row = torch.arange(len(kept), device=kept.device)
