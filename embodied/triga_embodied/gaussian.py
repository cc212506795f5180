"""Policies that give a mean for each dimension of each action in a chunk, and explore with normal noise."""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn

from triga import UserError, seeds
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns, Ragged
from triga_embodied.config import GaussianConfig
from triga_envs import Spec

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


class GaussianPolicy(Policy):
    """A token is one dimension of one action. Subclasses say what to keep of an observation, and what it implies."""

    log_std: Tensor

    def __init__(self, config: GaussianConfig, spec: Spec) -> None:
        super().__init__()
        if len(spec.action_shape) != 1:
            raise UserError(f"policy={config.name} needs an environment whose actions are vectors.")
        self.shape = (spec.chunk, *spec.action_shape)
        self.max_tokens = math.prod(self.shape)
        self.log_std = nn.Parameter(torch.full(spec.action_shape, config.log_std), requires_grad=config.learn_std)

    @abstractmethod
    def prepare(self, obs: Columns) -> Columns:
        """What `predict` needs. Frozen layers run here, once for each observation."""

    @abstractmethod
    def predict(self, inputs: Columns) -> tuple[Tensor, Tensor | None]:
        """Means, [decisions, chunk * dimensions], and with a critic, values, [decisions, chunk]."""

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        inputs = self.prepare(obs)
        means, values = self.predict(inputs)
        noise = seeds.normal(keys, self.max_tokens).view(-1, *self.shape)
        chunks = means.float().view_as(noise) + temperature * self.log_std.exp() * noise
        tokens = self._tokens(means, values, chunks, temperature or 1.0, entropy=False)
        return Decisions(chunks, inputs | {"chunk": chunks}, self._lengths(chunks), tokens)

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        assert isinstance(chunks, Tensor)
        return Decisions(chunks, self.prepare(obs) | {"chunk": chunks}, self._lengths(chunks), {})

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        tokens = self._tokens(*self.predict(inputs), inputs["chunk"], temperature, entropy)
        return {name: Ragged.of(column, self._lengths(inputs["chunk"])) for name, column in tokens.items()}

    def _lengths(self, chunks: Tensor) -> Tensor:
        return torch.full((len(chunks),), self.max_tokens, device=chunks.device)

    def _tokens(
        self, means: Tensor, values: Tensor | None, chunks: Tensor, temperature: float, entropy: bool
    ) -> Columns:
        log_std = self.log_std + math.log(temperature)
        noise = (chunks - means.float().view_as(chunks)) / log_std.exp()
        tokens = {"logprob": -noise.square() / 2 - log_std - _LOG_SQRT_2PI}
        if values is not None:
            tokens["value"] = values.float()[..., None]
        if entropy:
            tokens["entropy"] = log_std + _LOG_SQRT_2PI + 0.5
        return {name: column.expand_as(chunks).flatten() for name, column in tokens.items()}
