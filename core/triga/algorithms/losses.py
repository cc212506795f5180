"""Loss terms, element by element."""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

_MAX_LOG_RATIO = 20.0
"""Beyond this an exponential could overflow, and turn a clipped term's zero gradient into NaN."""


def ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def clipped_surrogate(
    ratios: Tensor, advantages: Tensor, low: float, high: float, dual: float | None
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped loss for each token, and whether the clip has cut off that token's gradient."""
    plain = -advantages * ratios
    loss = torch.maximum(plain, -advantages * ratios.clamp(1 - low, 1 + high))
    if dual is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual), loss)
    return loss, loss != plain


def cispo(ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return CISPO's loss for each token, and whether its weight was clipped. Every token keeps a gradient."""
    weights = ratios.detach().clamp(1 - low, 1 + high)
    return -weights * advantages * ratios.log(), weights != ratios


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float | None, delta: float) -> Tensor:
    """Return the critic's Huber loss. With `clip`, moving further than that from the old value earns nothing."""
    loss = huber_loss(values, returns, reduction="none", delta=delta)
    if clip is None:
        return loss
    held = values.clamp(old - clip, old + clip)
    return torch.maximum(loss, huber_loss(held, returns, reduction="none", delta=delta))


def kl(logprob: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """Estimate KL(policy, reference) at each token that the policy sampled, by Schulman's k1, k2 or k3."""
    difference = logprob - reference
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    return ratio(-difference) - 1 + difference
