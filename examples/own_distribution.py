"""A policy that samples and scores by itself: a categorical one, for an environment with one discrete action.

triga train gymnasium_ppo_mlp policy=own policy.id=examples/own_distribution.py:Categorical

A token is one sampled number. Here a decision has one for each action of its chunk.
"""

import torch
from torch import Tensor, nn

from triga.policy import Decisions, Policy
from triga.ragged import Ragged
from triga.seeds import uniform
from triga_embodied.config import OwnConfig
from triga_envs import Spec


class Categorical(Policy):
    """A perceptron that gives each action's logits, and with a critic its value."""

    def __init__(self, config: OwnConfig, spec: Spec, *, critic: bool) -> None:
        super().__init__()
        (features,), (choices,) = spec.shapes["state"], spec.choices
        self.max_tokens = spec.chunk

        def perceptron(outputs: int) -> nn.Module:
            return nn.Sequential(nn.Linear(features, config.width), nn.Tanh(), nn.Linear(config.width, outputs))

        self.actor = perceptron(spec.chunk * choices)
        self.value_head = perceptron(spec.chunk) if critic else None

    def act(self, obs: dict, keys: Tensor, temperature: float) -> Decisions:
        logits = self._logits(obs["state"].float())
        if not temperature:
            return self.encode(obs, logits.argmax(2, keepdim=True).float())
        cumulative = (logits / temperature).softmax(2).cumsum(2)
        draws = uniform(keys, self.max_tokens)[..., None]
        chosen = (cumulative[..., :-1] < draws).sum(2, keepdim=True)
        decisions = self.encode(obs, chosen.float())
        scores = self.score(decisions.inputs, temperature, entropy=False)
        return decisions._replace(tokens={name: column.values for name, column in scores.items()})

    def encode(self, obs: dict, chunks: Tensor) -> Decisions:
        """`chunks` is [decisions, spec.chunk, *spec.action_shape]. The inputs are all that `score` will get."""
        inputs = {"state": obs["state"].float(), "chosen": chunks.long()}
        return Decisions(chunks, inputs, self._lengths(chunks), tokens={})

    def score(self, inputs: dict, temperature: float, entropy: bool) -> dict:
        logprobs = (self._logits(inputs["state"]).float() / temperature).log_softmax(2)
        columns = {"logprob": logprobs.gather(2, inputs["chosen"])}
        if entropy:
            columns["entropy"] = -(logprobs.exp() * logprobs).sum(2)
        if self.value_head:
            columns["value"] = self.value_head(inputs["state"]).float()
        return {name: Ragged.of(column.flatten(), self._lengths(logprobs)) for name, column in columns.items()}

    def _logits(self, state: Tensor) -> Tensor:
        """[decisions, chunk, choices]"""
        return self.actor(state).unflatten(1, (self.max_tokens, -1))

    def _lengths(self, rows: Tensor) -> Tensor:
        return torch.full((len(rows),), self.max_tokens, device=rows.device)
