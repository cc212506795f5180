"""Flow matching, and the two ways in which RL makes its steps Gaussians. Time runs from 1, noise, to 0.

Log-probs and entropies follow RLinf's definitions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from triga import seeds
from triga.ragged import Columns
from triga_embodied.heads import normal

Field = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""A network that has seen the observations. From [rows, horizon, dimensions] noisy actions and [rows] times, it gives
the velocity, and the hidden states that it came from."""


class DenoiseStep(NamedTuple):
    """One step from noisy actions towards clean ones. The first three are [decisions, horizon, dimensions]."""

    deterministic: Tensor
    """Where the step leads without noise."""
    mean: Tensor
    std: Tensor
    """The standard deviation of the Gaussian, around `mean`, that a noisy step draws from."""
    hidden: Tensor


class Denoised(NamedTuple):
    """A sampled chunk, with what it takes to score it again."""

    actions: Tensor
    kept: Columns
    """What scores the decision again: the `chain` of noisy actions around the scored steps, and the `first` step."""
    tokens: Columns
    hidden: Tensor
    """[decisions, steps, ...]: the field's hidden states at every step."""


@dataclass(frozen=True)
class Denoiser:
    """The flow's sampler, which samples and scores chunks.

    Flow-SDE adds noise in one step of each decision, and Flow-Noise in all of them.
    """

    steps: int
    noise_level: float
    """Flow-SDE's."""
    learned_std: Callable[[Tensor], Tensor] | None = None
    """Flow-Noise's standard deviations, from the field's hidden states. Without it, this is Flow-SDE."""
    noisy_step: int | None = None
    """Which step Flow-SDE makes noisy. Without it, each decision draws one."""

    @property
    def scored_steps(self) -> int:
        return self.steps if self.learned_std else 1

    def draws(self, temperature: float) -> int:
        """Return how many chunks of noise a decision takes: the start, and in training one for each step."""
        return 1 + self.steps if temperature else 1

    def sample(self, field: Field, noise: Tensor, uniform: Tensor, temperature: float) -> Denoised:
        """Denoise a chunk from `noise[:, 0]`, and keep the part of the chain that is scored.

        Four steps lead through x0 ... x4. Under Flow-SDE, a decision that draws step 2 as its noisy one keeps
        `first` = 2 and `chain` = [x2, x3]. Under Flow-Noise, every step is noisy: `first` = 0, and the chain is whole.
        """
        every_step_is_noisy = self.learned_std is not None
        first = (uniform * self.steps).long()
        if every_step_is_noisy or self.noisy_step is not None:
            first = torch.full_like(first, 0 if every_step_is_noisy else self.noisy_step or 0)

        chain, steps = [noise[:, 0]], []
        for index in range(self.steps):
            step = self.step(field, chain[-1], torch.full_like(first, index), temperature or 1.0)
            actions = step.deterministic
            if temperature:
                sampled = step.mean + step.std * noise[:, 1 + index]
                is_noisy_step = (first == index) | every_step_is_noisy
                actions = torch.where(is_noisy_step[:, None, None], sampled, actions)
            chain.append(actions)
            steps.append(step)

        rows = torch.arange(len(first), device=first.device)[:, None]
        kept_links = first[:, None] + torch.arange(self.scored_steps + 1, device=first.device)
        scored_steps = kept_links[:, :-1]
        kept_chain = torch.stack(chain, 1)[rows, kept_links]
        means = torch.stack([step.mean for step in steps], 1)[rows, scored_steps]
        stds = torch.stack([step.std for step in steps], 1)[rows, scored_steps]
        tokens = self._tokens(kept_chain, means, stds, entropy=False)
        hidden = torch.stack([step.hidden for step in steps], 1)
        return Denoised(chain[-1], {"chain": kept_chain, "first": first}, tokens, hidden)

    def score(
        self, field: Field, chain: Tensor, first: Tensor, temperature: float, entropy: bool
    ) -> tuple[Columns, Tensor]:
        """Score a sampled decision's steps, and also return their [decisions, scored steps, ...] hidden states.

        The chain is known, so all its steps go through the field together. That takes `scored_steps` rows in a row for
        each decision.
        """
        count = self.scored_steps
        indices = (first[:, None] + torch.arange(count, device=chain.device)).flatten()
        step = self.step(field, chain[:, :-1].flatten(0, 1), indices, temperature)
        means, stds, hidden = (part.unflatten(0, (-1, count)) for part in (step.mean, step.std, step.hidden))
        return self._tokens(chain, means, stds, entropy), hidden

    def step(self, field: Field, x: Tensor, index: Tensor, temperature: float) -> DenoiseStep:
        delta = 1 / self.steps
        time = 1 - index.double() * delta
        velocity, hidden = field(x, time)
        deterministic = x - delta * velocity
        if self.learned_std:
            return DenoiseStep(deterministic, deterministic, temperature * self.learned_std(hidden), hidden)
        mean, std = sde(x, velocity, time.float()[:, None, None], delta, temperature * self.noise_level)
        return DenoiseStep(deterministic, mean, std, hidden)

    def _tokens(self, chain: Tensor, means: Tensor, stds: Tensor, entropy: bool) -> Columns:
        """Return the log-probs of a denoising chain, and its entropies if asked.

        Under Flow-Noise they are means over the steps and the first draw. Flow-SDE's noise is fixed, so its entropy
        counts as 0.
        """
        deviations, log_stds = chain[:, 1:] - means, stds.log()
        if self.learned_std:
            deviations, log_stds = torch.cat([chain[:, :1], deviations], 1), pad(log_stds, (0, 0, 0, 0, 1, 0))
        tokens = {"logprob": normal.logprob(deviations, log_stds).mean(1)}
        if entropy and self.learned_std:
            tokens["entropy"] = normal.entropy(log_stds).mean(1)
        elif entropy:
            tokens["entropy"] = torch.zeros_like(tokens["logprob"])
        return tokens


def draw_noise(keys: Tensor, count: int, horizon: int, dimensions: int) -> tuple[Tensor, Tensor]:
    """Return [decisions, count, horizon, dimensions] normal draws, and a uniform one for each decision."""
    noise = seeds.normal(keys, count * horizon * dimensions).view(len(keys), count, horizon, dimensions)
    return noise, seeds.uniform(seeds.key(keys), 1)[:, 0]


def training_time(uniform: Tensor) -> Tensor:
    """Turn uniform draws into times from 0.001 + 0.999 Beta(1.5, 1), which favours the noisy end."""
    return (0.001 + 0.999 * uniform ** (1 / 1.5)).float()


def matching_errors(field: Field, actions: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared errors of the velocity on the way from `noise` to `actions`, and the hidden states."""
    velocity, hidden = field(actions.lerp(noise, time[:, None, None]), time)
    return (velocity - (noise - actions)).square(), hidden


def sde(x: Tensor, velocity: Tensor, time: Tensor, delta: float, level: float) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation of a noisy step, whose drift keeps the flow's marginals."""
    variance = level**2 * time / (1 - time).clamp(min=delta)
    mean = x - delta * velocity - variance * delta / (2 * time) * (x + (1 - time) * velocity)
    return mean, (variance * delta).sqrt().expand_as(mean)
