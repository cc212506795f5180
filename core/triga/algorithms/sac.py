"""Soft actor-critic. RLPD is a setting of it with demonstrations, and DSRL one whose actor steers a frozen policy."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from triga import builders, seeds
from triga.algorithms import critics, update_schedule
from triga.algorithms.critics import Critics
from triga.algorithms.transitions import TransitionBuffer, Transitions
from triga.batch import INTERVENED, Batch
from triga.capabilities import HasSquashedActor, KeepsStatistics
from triga.config import Config
from triga.config.algorithm import SACConfig
from triga.device import upload
from triga.ragged import Columns
from triga.training import ranks
from triga.training.algorithm import Algorithm, Learner, Terms
from triga.training.optimizer import Optimizer
from triga.training.replay import ReplayBuffer
from triga_envs import UserError

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
_STATISTICS_ROWS = 2048
"""The most decisions of the demonstrations from which running statistics start."""


class Minibatch(NamedTuple):
    """One rank's share of an update's transitions and random draws."""

    transitions: Transitions
    noise: Tensor
    """[rows, action size]: the normal draws behind the actor's actions."""
    next_noise: Tensor
    target_critics: Tensor | None
    """The indices of the target networks that are used. It is None if all are."""
    size: int
    """The number of transitions on all ranks together."""


class SAC(Algorithm):
    """Soft actor-critic, which trains a squashed actor and its Q-networks from a replay buffer.

    Its updates are always in float32. Every rank draws the same mini-batch, and computes a share of its gradient.
    """

    scoring = None
    buffer: ReplayBuffer

    def __init__(self, config: Config, learner: Learner) -> None:
        super().__init__(config, learner)
        assert isinstance(config.algorithm, SACConfig)
        settings = self.settings = config.algorithm
        if not isinstance(learner.policy, HasSquashedActor):
            raise UserError(f"SAC cannot train a {type(learner.policy).__name__}, which has no `squashed_actor`.")
        self.actor = learner.policy.squashed_actor()
        self._actor_weights = [weight for weight in learner.policy.parameters() if weight.requires_grad]
        device = learner.compute.device
        torch.manual_seed(int(seeds.key(config.run.seed, seeds.SeedStream.REPLAY)))
        sizes = (self.actor.action_size, settings.critics, settings.critic_width)
        self.critics = Critics(self.actor.critic_encoder(), *sizes, normalized=settings.critic_layer_norm).to(device)
        self.targets = self.critics.target_copy()
        self._critic_weights: list[Tensor] = list(self.critics.parameters())
        self._target_weights: list[Tensor] = list(self.targets.parameters())
        self.log_alpha = nn.Parameter(torch.tensor([math.log(settings.initial_alpha)], device=device))
        alpha = nn.ParameterDict({"log": self.log_alpha})
        self.networks.update({"critics": self.critics, "targets": self.targets, "alpha": alpha})

        trained = {name: weight for name, weight in self.networks.named_parameters() if weight.requires_grad}
        lr = config.optim.lr if config.optim.value_lr is None else config.optim.value_lr
        optim = replace(config.optim, lr=lr, weight_decay=0.0, max_grad_norm=math.inf)
        self.optimizers["critics"] = Optimizer(optim, trained)
        self.transitions = TransitionBuffer(config.replay.limit_gb, settings.gamma)
        self.buffer = self.transitions.rows
        self.demonstrations = self._read_demonstrations() if config.replay.demonstrations else None

    def train_step(self, batch: Batch, step: int) -> dict[str, float]:
        count = update_schedule.update_count(self.config, self.buffer, batch, self.transitions.add(batch))
        generator = seeds.generator(self.config.run.seed, seeds.SeedStream.REPLAY, step)
        for number in range(1, count + 1):
            trains_actor = number % self.settings.actor_every == 0 or number == count
            self.update(self.draw(generator), trains_actor=trains_actor)
        metrics = {"critic_updates": count, "alpha": float(self.log_alpha.detach().exp())}
        return metrics | self.buffer.metrics()

    def draw(self, generator: torch.Generator) -> Minibatch:
        settings, device = self.settings, self.learner.compute.device
        size = update_schedule.minibatch_size(self.config)
        if self.demonstrations is None:
            transitions = self.transitions.sample(size, generator)
        else:
            demonstrated = round(self.config.replay.demonstration_share * size)
            transitions = self.transitions.sample(size - demonstrated, generator)
            transitions = transitions.followed_by(self.demonstrations.sample(demonstrated, generator))
        own = slice(ranks.rank(), None, ranks.count())
        transitions = transitions.sliced(own).to(device)
        for inputs in (transitions.inputs, transitions.next_inputs) if settings.shift_pixels else ():
            for name in critics.frame_names(inputs):
                shifts = torch.randint(
                    -settings.shift_pixels, settings.shift_pixels + 1, (size, 2), generator=generator
                )
                inputs[name] = critics.shifted(inputs[name], upload(shifts[own], device))
        noise, next_noise = upload(torch.randn(2, size, self.actor.action_size, generator=generator)[:, own], device)
        chosen = None
        if settings.target_critics < settings.critics:
            chosen = upload(torch.randperm(settings.critics, generator=generator)[: settings.target_critics], device)
        return Minibatch(transitions, noise, next_noise, chosen, size)

    def update(self, minibatch: Minibatch, *, trains_actor: bool = True) -> None:
        """Update the critics and their targets. With `trains_actor`, also alpha, and then the actor."""
        inputs, size = minibatch.transitions.inputs, minibatch.size
        alpha = self.log_alpha.detach().exp()
        features = self.critics.encoder(inputs)
        values = self.critics(features, inputs["chunk"].flatten(1))
        critic_loss = (values - self._target_values(minibatch, alpha)).square().sum() / (2 * size)
        critic_loss.backward()
        if trains_actor:
            actions, logprobs = self._sample(inputs, minibatch.noise)
            excess_entropy = -logprobs.detach() - self.settings.target_entropy * self.actor.action_size
            self.log_alpha.grad = excess_entropy.sum(0, keepdim=True) / size
        critics_norm = self.optimizers["critics"].step(self.learner.lr_scale)
        with torch.no_grad():
            torch._foreach_lerp_(self._target_weights, self._critic_weights, self.settings.tau)
        if not trains_actor:
            return

        values_by_critic = self.critics(features.detach(), actions)
        action_values = values_by_critic.amin(0) if self.settings.actor_value == "min" else values_by_critic.mean(0)
        actor_loss = (alpha * logprobs - action_values).sum() / size
        if INTERVENED in inputs:
            errors = (actions - inputs["chunk"].flatten(1)).square().mean(1)
            actor_loss = actor_loss + self.settings.correction_coef * (errors * inputs[INTERVENED]).sum() / size
        # If the critics' update was skipped, a NaN has the actor's skipped too, and that is counted as a bad value.
        actor_loss.backward(torch.where(critics_norm.isfinite(), 1.0, torch.nan), inputs=self._actor_weights)
        terms: Terms = {
            "loss/policy": actor_loss.detach(),
            "loss/critic": critic_loss.detach(),
            "actor/entropy": -logprobs.detach().sum() / size,
            "value/mean": values.detach().sum() / (size * len(values)),
        }
        self.learner.apply_gradients(terms)

    def adapt(self, inputs: Columns) -> None:
        self.critics.encoder.adapt(inputs)

    def after_restore(self) -> None:
        self.transitions.relink()

    @torch.no_grad()
    def _target_values(self, minibatch: Minibatch, alpha: Tensor) -> Tensor:
        transitions = minibatch.transitions
        actions, logprobs = self._sample(transitions.next_inputs, minibatch.next_noise)
        features = self.targets.encoder(transitions.next_inputs)
        next_values = self.targets(features, actions, minibatch.target_critics).amin(0)
        if self.settings.entropy_in_targets:
            next_values = next_values - alpha * logprobs
        return transitions.rewards + transitions.discounts * next_values

    def _sample(self, inputs: Columns, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return [rows, action size] actions that pass a gradient to the actor, and their [rows] log-probs."""
        means, log_stds = self.actor.normal(inputs)
        unsquashed = torch.addcmul(means, log_stds.exp(), noise)
        log_slopes = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))  # This is log(1 - tanh²).
        logprobs = -noise.square() / 2 - _LOG_SQRT_2PI - log_stds - log_slopes
        return unsquashed.tanh(), logprobs.sum(1)

    @torch.no_grad()
    def _read_demonstrations(self) -> TransitionBuffer:
        """Read them into a buffer that is not saved, and start the running statistics from them."""
        config, policy, device = self.config, self.learner.policy, self.learner.compute.device
        buffer = TransitionBuffer(config.replay.limit_gb, self.settings.gamma)
        for episode in builders.env(config).recorded_episodes(str(config.replay.demonstrations), self.actor.spec):
            obs = policy.to_device({**episode.inputs}, device)
            chunks = obs.pop("chunk")
            corrections = {INTERVENED: obs[INTERVENED]} if config.env.calls_policy else {}
            buffer.add(replace(episode, inputs=policy.encode(obs, chunks).inputs | corrections))
            if buffer.rows.start:
                raise UserError(f"replay.demonstrations need more than replay.limit_gb={config.replay.limit_gb:g}.")
        evenly_spaced = torch.arange(0, len(buffer.rows), math.ceil(len(buffer.rows) / _STATISTICS_ROWS))
        inputs = policy.to_device(buffer.rows.rows(evenly_spaced, buffer.input_names), device)
        if isinstance(policy, KeepsStatistics):
            policy.adapt(inputs)
        self.adapt(inputs)
        return buffer
