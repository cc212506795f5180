"""The flow head: a perceptron denoises a chunk, as π0's action expert does. It can imitate several ways to act."""

import math
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from triga.capabilities import IS_BAD
from triga.policy import NOISE_KEYS, Policy
from triga.ragged import Columns
from triga_embodied.config import SmallConfig
from triga_embodied.heads import denoising
from triga_embodied.layers import ActionUnits, perceptron
from triga_embodied.small.head import Head, refuse_choices
from triga_envs import Spec

_TIME_FREQUENCIES = 4


class FlowHead(Head):
    """The action head that denoises a chunk.

    Its outputs are the features of the observation, which its own `network` reads at every denoising step.

    A demonstration's negated flow-matching error stands in for its log-prob.
    """

    def __init__(self, policy: Policy, config: SmallConfig, spec: Spec, features: int) -> None:
        super().__init__(policy, spec)
        refuse_choices(spec, "flow")
        self.outputs = features
        self._denoiser = denoising.Denoiser(config.denoise_steps, config.noise_level, noisy_step=config.noisy_step)
        self._predicts_actions = config.flow_target == "actions"
        inputs = features + self.tokens + 2 * _TIME_FREQUENCIES
        policy.network = perceptron(inputs, config.width, self.tokens, nn.SiLU, gain=0.01)
        policy.action_units = ActionUnits(spec.action_shape[0], fits=config.normalize_actions)

    def decide(self, outputs: Tensor, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        """A flow has no likeliest action, so it draws its starting noise at any temperature."""
        noise, uniform = denoising.draw_noise(keys, self._denoiser.draws(temperature), *self.shape)
        denoised = self._denoiser.sample(self._field(outputs), noise, uniform, temperature)
        return self._units.restored(denoised.actions), denoised.kept, denoised.tokens if temperature else {}

    def denoise(self, outputs: Tensor, steering: Tensor) -> Tensor:
        """Return the chunks whose every action starts from this [decisions, dimensions] noise."""
        start = steering[:, None, None].expand(-1, 1, *self.shape)
        denoised = self._denoiser.sample(self._field(outputs), start, torch.zeros_like(steering[:, 0]), 0.0)
        return self._units.restored(denoised.actions)

    def imitation_columns(self, chunks: Tensor) -> Columns:
        return {"chunk": chunks, NOISE_KEYS: torch.arange(len(chunks), device=chunks.device)}

    def score(self, outputs: Tensor, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        if "chain" in inputs:
            return self._denoiser.score(self._field(outputs), inputs["chain"], inputs["first"], temperature, entropy)[0]
        noise, uniform = denoising.draw_noise(inputs[NOISE_KEYS], 1, *self.shape)
        time = denoising.training_time(uniform)
        if self._predicts_actions:  # No step starts later, and there the velocity's error would grow without bound.
            time = time.clamp(min=1 / self._denoiser.steps)
        actions = self._units.normalized(inputs["chunk"])
        errors, _ = denoising.matching_errors(self._field(outputs, inputs.get(IS_BAD)), actions, noise[:, 0], time)
        return {"logprob": -errors} | ({"entropy": torch.zeros_like(errors)} if entropy else {})

    def adapt(self, inputs: Columns) -> None:
        if "chunk" in inputs:  # Only demonstrations and labels have it.
            self._units.fit_once(inputs["chunk"].flatten(0, 1))

    @property
    def _units(self) -> ActionUnits:
        return cast(ActionUnits, self._policy.action_units)

    def _field(self, features: Tensor, is_bad: Tensor | None = None) -> denoising.Field:
        network = cast(nn.Module, self._policy.network)
        velocity = partial(self._policy.compiler.call, _velocity, network, self._predicts_actions, features, is_bad)
        return lambda x, time: (velocity(x.flatten(1), time.float()[:, None]).view_as(x), features)


def _velocity(
    network: nn.Module, predicts_actions: bool, features: Tensor, is_bad: Tensor | None, x: Tensor, time: Tensor
) -> Tensor:
    """RECAP's mark shifts the time's waves to where no time has them. So any trained flow takes it as it is."""
    angles = time * math.pi * 2 ** torch.arange(_TIME_FREQUENCIES, device=time.device) / 2
    waves = torch.cat([angles.sin(), angles.cos()], 1)
    predicted = network(torch.cat([features, x, waves if is_bad is None else waves + is_bad[:, None]], 1)).float()
    return (x - predicted) / time if predicts_actions else predicted
