"""Actions as tokens: each dimension, from -1 to 1, is one of some bins. A higher bin stands for a lower value."""

import numpy as np
import torch
from torch import Tensor

from triga.ragged import Columns

_RULED_OUT = -1e9
"""It is finite, so that an entropy has no 0 times infinity."""


def to_bins(actions: Tensor, count: int) -> Tensor:
    edges = torch.from_numpy(np.linspace(-1, 1, count)).to(actions.device)
    return count - torch.bucketize(actions.clamp(-1, 1), edges, right=True)


def from_bins(bins: Tensor, count: int) -> Tensor:
    return (2 * (count - 1 - bins).clamp(0, count - 2).double() + 1) / (count - 1) - 1


def among_likeliest(logits: Tensor, count: int | None, chosen: Tensor | None = None) -> Tensor:
    """Rule out all but the `count` likeliest bins. Any `chosen` one stays, though training has since demoted it."""
    if count is None or count >= logits.shape[-1]:
        return logits
    is_kept = logits >= logits.topk(count).values[..., -1:]
    if chosen is not None:
        is_kept = is_kept.scatter(-1, chosen[..., None], True)
    return logits.masked_fill(~is_kept, _RULED_OUT)


def sample(logits: Tensor, draws: Tensor, temperature: float) -> Tensor:
    """Choose a bin for each of the uniform `draws`, from [..., bins] logits. Temperature 0 takes the likeliest."""
    if not temperature:
        return logits.argmax(-1)
    below = (logits.double() / temperature).softmax(-1).cumsum(-1) < draws[..., None]
    return below.sum(-1).clamp(max=logits.shape[-1] - 1)


def log_probs(logits: Tensor, chosen: Tensor, temperature: float, entropy: bool) -> Columns:
    """Return the `logprob` of each chosen index and, if asked, the `entropy` of its distribution."""
    logprobs = (logits / temperature).log_softmax(-1)
    tokens = {"logprob": logprobs.gather(-1, chosen[..., None])[..., 0]}
    return tokens | ({"entropy": -(logprobs.exp() * logprobs).sum(-1)} if entropy else {})
