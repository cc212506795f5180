"""Loss terms, element by element."""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

_MAX_LOG_RATIO = 20.0
"""Beyond this an exponential could overflow, and turn a clipped term's zero gradient into NaN."""
_MAX_K3 = 10.0
"""As in verl. k3 grows exponentially, so one token that the reference much prefers would be the whole gradient."""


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


def clip_log_ratios(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Return GMPO's log-ratios, which gain nothing beyond -`low` or `high` in the direction of their advantage."""
    return torch.where(advantages > 0, log_ratios.clamp(max=high), log_ratios.clamp(min=-low))


def sapo(ratios: Tensor, advantages: Tensor, tau_positive: float, tau_negative: float) -> Tensor:
    """Return SAPO's loss for each token. At a ratio of 1 it has PPO's gradient, which then fades smoothly."""
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratios - 1))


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
    return (ratio(-difference) - 1 + difference).clamp(max=_MAX_K3)
