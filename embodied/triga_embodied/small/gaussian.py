"""The Gaussian head: a mean for each dimension of each action in a chunk, and normal noise to explore with.

A dimension that is a choice is drawn from a softmax instead. With `policy.squash`, the network also gives each
standard deviation, and tanh keeps the actions between -1 and 1.
"""

import math
from typing import cast

import torch
from torch import Tensor, nn

from triga import seeds
from triga.policy import Policy
from triga.ragged import Columns
from triga_embodied.config import GaussianConfig
from triga_embodied.heads import bins, normal
from triga_embodied.small.head import Head
from triga_embodied.validation import check_squashable
from triga_envs import Spec

_LOG_STD_RANGE = (-20.0, 2.0)
_NEARLY_ONE = 1 - 1e-6
"""A squashed action is kept within this, where tanh can still be undone in float32."""
_LARGEST_LABEL = 0.995
"""A demonstrated action is moved inside this, since a squashed Gaussian gives the limits themselves no density."""


class GaussianHead(Head):
    """The action head that samples around a mean.

    Its outputs are a mean for each token, then logits, [chunk, discrete dimensions, most choices]. If it is
    squashed, the means are followed by what each token adds to `log_std`.

    It gives its policy:

        log_std     [dimensions]
        discrete    the indices of the action's dimensions that are choices, and not real numbers
        barred      [discrete dimensions, most choices], true at the logits that a dimension does not use
    """

    def __init__(self, policy: Policy, config: GaussianConfig, spec: Spec) -> None:
        super().__init__(policy, spec)
        self._is_squashed = bool(config.squash)
        if self._is_squashed:
            check_squashable(spec)
        learns_std = config.learn_std and not self._is_squashed
        policy.log_std = nn.Parameter(torch.full(spec.action_shape, config.log_std), requires_grad=learns_std)
        counts = torch.tensor(spec.choices, dtype=torch.int64)
        barred = torch.arange(max(spec.choices, default=0)) >= counts[counts > 0, None]
        policy.register_buffer("discrete", counts.nonzero().flatten(), persistent=False)
        policy.register_buffer("barred", barred, persistent=False)
        self.outputs = self.tokens + (self.tokens if self._is_squashed else spec.chunk * barred.numel())

    def decide(self, outputs: Tensor, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        chunks = self.means(outputs).clone()
        if temperature:
            chunks += temperature * self.log_stds(outputs).exp() * seeds.normal(keys, self.tokens).view_as(chunks)
        if self._is_squashed:
            chunks = chunks.tanh().clamp(-_NEARLY_ONE, _NEARLY_ONE)
        if len(self._discrete):
            logits = self._logits(outputs)
            if temperature:  # the Gumbel-max trick
                draws = seeds.uniform(seeds.key(keys), logits[0].numel()).view_as(logits)
                logits = logits - temperature * draws.log().neg().log()
            chunks[..., self._discrete] = logits.argmax(-1).float()
        chosen = {"chunk": chunks}
        return chunks, chosen, self.score(outputs, chosen, temperature, entropy=False) if temperature else {}

    def imitation_columns(self, chunks: Tensor) -> Columns:
        return {"chunk": chunks.clamp(-_LARGEST_LABEL, _LARGEST_LABEL) if self._is_squashed else chunks}

    def score(self, outputs: Tensor, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        chunks = inputs["chunk"]
        log_std = self.log_stds(outputs) + math.log(temperature)
        unsquashed = chunks.atanh() if self._is_squashed else chunks
        tokens = {"logprob": normal.logprob(unsquashed - self.means(outputs), log_std)}
        if self._is_squashed:
            tokens["logprob"] = tokens["logprob"] - (-chunks.square()).log1p()
        if entropy:  # A squashed policy's is that of its Gaussian, before tanh.
            tokens["entropy"] = normal.entropy(log_std).expand_as(chunks)
        if len(self._discrete):
            choice = bins.log_probs(self._logits(outputs), chunks[..., self._discrete].long(), temperature, entropy)
            tokens = {name: column.index_copy(2, self._discrete, choice[name]) for name, column in tokens.items()}
        return tokens

    def means(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.tokens].float().unflatten(1, self.shape)

    def log_stds(self, outputs: Tensor) -> Tensor:
        shared = cast(Tensor, self._policy.log_std)
        if not self._is_squashed:
            return shared
        return (shared + outputs[:, self.tokens :].float().unflatten(1, self.shape)).clamp(*_LOG_STD_RANGE)

    @property
    def _discrete(self) -> Tensor:
        return cast(Tensor, self._policy.discrete)

    def _logits(self, outputs: Tensor) -> Tensor:
        barred = cast(Tensor, self._policy.barred)
        logits = outputs[:, self.tokens :].float().unflatten(1, (self.shape[0], *barred.shape))
        return logits.masked_fill(barred, -1e9)
