"""Which logged decisions were good: a value function, and each decision's advantage under it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triga.capabilities import CriticEncoder
from triga.config.algorithm import RecapConfig
from triga.ragged import Columns, move

_WIDTH, _MINIBATCH, _LEARNING_RATE = 128, 256, 2e-3


class Outcomes(NamedTuple):
    """What came of each decision of some episodes, which lie end to end. Every field is [decisions]."""

    returns: Tensor
    """The discounted sum of the rewards from the decision to its episode's end."""
    steps_left: Tensor
    """The number of actions that ran from the decision to that end."""
    is_last: Tensor
    task: Tensor
    intervened: Tensor

    @property
    def episode(self) -> Tensor:
        return self.is_last.cumsum(0) - self.is_last.long()

    @property
    def steps_done(self) -> Tensor:
        is_first = self.is_last.roll(1)
        return self.steps_left[is_first][self.episode] - self.steps_left


class Marks(NamedTuple):
    """The judgement of those decisions."""

    is_good: Tensor
    explained_variance: float
    """How much of the returns the value function foresees, in episodes that it was not fitted on."""


def mark(outcomes: Outcomes, values: Tensor, settings: RecapConfig) -> Marks:
    gains, is_good = advantages(outcomes, values, settings.gamma, settings.lookahead), outcomes.intervened.clone()
    for task in outcomes.task.unique():
        own = outcomes.task == task
        is_good[own] |= gains[own] >= gains[own].quantile(1 - settings.good_share)
    unexplained = (outcomes.returns - values).var() / outcomes.returns.var().clamp(min=1e-12)
    return Marks(is_good, max(-1.0, 1 - float(unexplained)))


def advantages(outcomes: Outcomes, values: Tensor, gamma: float, lookahead: int) -> Tensor:
    """Return the rewards of the next `lookahead` decisions, plus the value after them, less the value now."""
    errors, episode = outcomes.returns - values, outcomes.episode
    ahead = torch.arange(len(values)) + lookahead
    later = ahead.clamp(max=len(values) - 1)
    goes_on = (later == ahead) & (episode[later] == episode)
    discounts = (gamma ** (outcomes.steps_left - outcomes.steps_left[later])).where(goes_on, 0)
    return errors - discounts * errors[later]


class _Value(nn.Module):
    def __init__(self, encoder: CriticEncoder, tasks: int, *, has_clock: bool) -> None:
        super().__init__()
        self.encoder, self.first, self.task = encoder, nn.Linear(encoder.features, _WIDTH), nn.Embedding(tasks, _WIDTH)
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, 1))
        self.clock = nn.Linear(1, _WIDTH) if has_clock else None

    def forward(self, obs: Columns, task: Tensor, time: Tensor) -> Tensor:
        features = self.first(self.encoder(obs)) + self.task(task)
        return self.rest(features + self.clock(time[:, None]) if self.clock else features)[:, 0]


def held_out_values(
    observe: Callable[[Tensor], Columns],
    outcomes: Outcomes,
    build_encoder: Callable[[], CriticEncoder],
    *,
    gamma: float,
    updates: int,
    seed: int,
    device: torch.device,
) -> Tensor:
    """Return each decision's value. `observe` gives the observations of the decisions with these indices.

    One network is fitted to the even episodes, and values the odd, and another the reverse. A network that had learned
    an episode's outcome by heart would find no advantage anywhere in it.

    Where rewards come all along an episode, a return depends on the time that is left. So the networks are then told
    the time, or else the last decisions before a time limit would all be marked alike.
    """
    known, tasks = outcomes.task.unique(return_inverse=True)
    scale, mean = torch.std_mean(outcomes.returns)
    targets, values = ((outcomes.returns - mean) / scale.clamp(min=1e-6)).to(device), torch.zeros(len(tasks))
    rewards = advantages(outcomes, torch.zeros(len(tasks)), gamma, lookahead=1)
    is_dense = bool((rewards[~outcomes.is_last].abs() > 1e-3 * scale).any())
    times = 4 * outcomes.steps_done / outcomes.steps_left.max() - 2
    torch.manual_seed(seed)

    def predict(network: _Value, rows: Tensor) -> Tensor:
        return network(move(observe(rows), device), tasks[rows].to(device), times[rows].to(device))

    for is_fitted_on in (outcomes.episode % 2 == 0, outcomes.episode % 2 == 1):
        fitted, valued = is_fitted_on.nonzero()[:, 0], (~is_fitted_on).nonzero()[:, 0]
        network = _Value(build_encoder(), len(known), has_clock=is_dense).to(device)
        network.encoder.adapt(move(observe(fitted[torch.randint(len(fitted), (4 * _MINIBATCH,))]), device))
        adam = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, updates)
        for rows in fitted[torch.randint(len(fitted), (updates, _MINIBATCH))]:
            (predict(network, rows) - targets[rows]).square().mean().backward()
            adam.step()
            adam.zero_grad()
            schedule.step()
        with torch.no_grad():
            values[valued] = torch.cat([predict(network, rows) for rows in valued.split(_MINIBATCH)]).cpu()
    return mean + scale * values
