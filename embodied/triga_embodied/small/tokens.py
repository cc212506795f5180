"""The token head: each dimension of each action is one of 256 bins, all chosen in one pass, as in OpenVLA-OFT."""

import math
from typing import cast

import torch
from torch import Tensor

from triga import UserError, seeds
from triga.policy import Policy
from triga.ragged import Columns
from triga_embodied.heads import bins
from triga_embodied.small.head import Head, refuse_choices
from triga_envs import Spec

_BINS = 256
_WAVES = 10
_EDGE = 1.001
"""The largest action that the bins hold, but for rounding."""


class TokenHead(Head):
    """The action head that chooses one of 256 bins for each number of a chunk.

    A token's logits are a weighted sum of a few shapes over the bins, and the network gives the weights.

    A pretrained model knows that neighbouring bins are alike. The shapes give a new network the same knowledge: they
    are cosine waves, and a spike at either end, where clipped actions gather.
    """

    def __init__(self, policy: Policy, spec: Spec) -> None:
        super().__init__(policy, spec)
        refuse_choices(spec, "tokens")
        if any(low < -_EDGE or high > _EDGE for low, high in spec.saturation_limits):
            raise UserError(
                f"policy.head=tokens has bins from -1 to 1, and {spec.tasks[0]} takes actions beyond those. Give its "
                "action space finite bounds, to which they are then scaled, or use another head."
            )
        self._env_clips = bool(spec.saturation_limits)
        frequencies, places = torch.arange(1, _WAVES + 1)[:, None], (torch.arange(_BINS) + 0.5) / _BINS
        waves = 2 * (math.pi * frequencies * places).cos() / frequencies
        ends = torch.eye(_BINS)[bins.to_bins(torch.tensor([-1.0, 1.0]), _BINS)]
        policy.register_buffer("bin_shapes", torch.cat([waves, ends]), persistent=False)
        self.outputs = self.tokens * (_WAVES + len(ends))

    def decide(self, outputs: Tensor, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        logits = self._logits(outputs)
        chosen = bins.sample(logits, seeds.uniform(keys, self.tokens).unflatten(1, self.shape), temperature)
        tokens = bins.log_probs(logits, chosen, temperature, entropy=False) if temperature else {}
        return bins.from_bins(chosen, _BINS).float(), {"bins": chosen}, tokens

    def imitation_columns(self, chunks: Tensor) -> Columns:
        if not self._env_clips and (largest := float(chunks.abs().max())) > _EDGE:
            raise UserError(
                f"policy.head=tokens has bins from -1 to 1, and a demonstrated action is as large as {largest:.3g}. "
                "Give a data set its bounds with env.action_low and env.action_high, or use another head."
            )
        return {"bins": bins.to_bins(chunks, _BINS)}

    def score(self, outputs: Tensor, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        return bins.log_probs(self._logits(outputs), inputs["bins"], temperature, entropy)

    def _logits(self, outputs: Tensor) -> Tensor:
        return (outputs.unflatten(1, (*self.shape, -1)) @ cast(Tensor, self._policy.bin_shapes)).float()
