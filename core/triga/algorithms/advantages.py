"""Advantage estimators. A unit is whatever gets credit: a token, an action or a decision."""

import torch
from torch import Tensor

from triga.ragged import segment_ids


def discounted_sums(terms: Tensor, discount: float, offsets: Tensor) -> Tensor:
    """Return x, where x[t] = terms[t] + discount * x[t + 1] within each episode.

    It doubles its span on each pass, and so needs no loop over the steps.

    terms: [units]. offsets: [episodes + 1].
    """
    remaining = offsets[1:][segment_ids(offsets)] - torch.arange(len(terms), device=terms.device)
    sums, span, longest = terms, 1, int(remaining.max())
    while span < longest:
        sums = sums + torch.where(remaining > span, discount**span * sums.roll(-span), 0)
        span *= 2
    return sums


def gae(rewards: Tensor, values: Tensor, bootstrap: Tensor, offsets: Tensor, gamma: float, lam: float) -> Tensor:
    """Return each unit's advantage, by generalised advantage estimation (GAE).

    rewards, values: [units]. bootstrap: [episodes], the value after the last unit, which is 0 after a termination.
    """
    following = values.roll(-1).index_put((offsets[1:] - 1,), bootstrap.to(values.dtype))
    return discounted_sums(rewards + gamma * following - values, gamma * lam, offsets)


def _over_group(values: Tensor, group: Tensor, reduce: str) -> Tensor:
    """Reduce the values over each group, and give every episode its own group's result."""
    index = group.unique(return_inverse=True)[1]
    return torch.zeros_like(values).scatter_reduce(0, index, values, reduce, include_self=False)[index]


def in_flat_group(returns: Tensor, group: Tensor) -> Tensor:
    """Return [episodes], true where the episode's whole group earned the same, and so gives no advantage."""
    return _over_group(returns, group, "amax") == _over_group(returns, group, "amin")


def in_group_between(returns: Tensor, group: Tensor, low: float, high: float) -> Tensor:
    """Return [episodes], true where the mean return of the episode's group lies within these bounds."""
    means = _over_group(returns, group, "mean")
    return (low <= means) & (means <= high)


def group_advantages(returns: Tensor, group: Tensor, *, scale: bool) -> Tensor:
    """Return each episode's return less its group's mean. With `scale`, it is in sample standard deviations.

    returns, group: [episodes]. A flat group gets exact zeros.
    """
    centred = torch.where(in_flat_group(returns, group), 0, returns - _over_group(returns, group, "mean"))
    if not scale:
        return centred
    others = (_over_group(torch.ones_like(returns), group, "sum") - 1).clamp(min=1)
    return centred / ((_over_group(centred.square(), group, "sum") / others).sqrt() + 1e-6)


def leave_one_out(returns: Tensor, group: Tensor) -> Tensor:
    """Return each episode's return less the mean of the others in its group."""
    count = _over_group(torch.ones_like(returns), group, "sum")
    return group_advantages(returns, group, scale=False) * count / (count - 1).clamp(min=1)


def whiten(advantages: Tensor) -> Tensor:
    return (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
