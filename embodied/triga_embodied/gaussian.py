"""Policies that give a mean for each dimension of each action in a chunk, and explore with normal noise.

A dimension that is a choice is drawn from a softmax instead. With `policy.squash`, the network also gives each
standard deviation, and tanh keeps the actions between -1 and 1.
"""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn

from triga import UserError, seeds
from triga.policy import CriticEncoder, Decisions, Policy, SquashedActor
from triga.ragged import Column, Columns, Ragged
from triga_embodied import normal
from triga_embodied.config import GaussianConfig
from triga_embodied.encoder import ObservationEncoder, blank_observation
from triga_embodied.misfits import check_squashable
from triga_envs import Spec

_LOG_STD_RANGE = (-20.0, 2.0)
_NEARLY_ONE = 1 - 1e-6
"""A squashed action is kept within this, where tanh can still be undone in float32."""
_LARGEST_LABEL = 0.995
"""A demonstrated action is moved inside this, since a squashed Gaussian gives the limits themselves no density."""


class GaussianPolicy(Policy):
    """A policy that samples each real dimension of an action from a Gaussian, and each discrete one from logits.

    A token is one dimension of one action. Subclasses implement `prepare` and `predict`.
    """

    log_std: Tensor
    discrete: Tensor
    """The indices of the action's dimensions that are choices, and not real numbers."""
    barred: Tensor
    """[discrete dimensions, most choices]: true at the logits that a dimension with fewer choices does not use."""
    rows_alone = 256  # `eval_batch_size` reads it, and a subclass may set either.

    def __init__(self, config: GaussianConfig, spec: Spec) -> None:
        super().__init__()
        if len(spec.action_shape) != 1:
            raise UserError(f"policy={config.name} needs an environment whose actions are vectors.")
        self.shape = (spec.chunk, *spec.action_shape)
        self.max_tokens = math.prod(self.shape)
        self._env_spec, self._is_squashed = spec, bool(config.squash)
        if self._is_squashed:
            check_squashable(spec)
        learns_std = config.learn_std and not self._is_squashed
        self.log_std = nn.Parameter(torch.full(spec.action_shape, config.log_std), requires_grad=learns_std)
        counts = torch.tensor(spec.choices, dtype=torch.int64)
        self.register_buffer("discrete", counts.nonzero().flatten(), persistent=False)
        self.register_buffer("barred", torch.arange(max(spec.choices, default=0)) >= counts[counts > 0, None], False)
        self.outputs = self.max_tokens + (self.max_tokens if self._is_squashed else spec.chunk * self.barred.numel())
        """A mean for each token, then logits, [chunk, discrete dimensions, most choices]. If it is squashed, the means
        are followed by what each token adds to `log_std`."""

    @abstractmethod
    def prepare(self, obs: Columns) -> Columns:
        """Turn observations into the inputs of `predict`. Frozen layers run here, once for each observation."""

    @abstractmethod
    def predict(self, inputs: Columns) -> tuple[Tensor, Tensor | None]:
        """Return the outputs, as [decisions, self.outputs], and a critic's [decisions, chunk] values or None."""

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        inputs = self.prepare(obs)
        outputs, values = self._predicted(inputs)
        chunks = self._means(outputs).clone()
        if temperature:
            chunks += temperature * self._log_stds(outputs).exp() * seeds.normal(keys, self.max_tokens).view_as(chunks)
        if self._is_squashed:
            chunks = chunks.tanh().clamp(-_NEARLY_ONE, _NEARLY_ONE)
        if len(self.discrete):
            logits = self._logits(outputs)
            if temperature:  # the Gumbel-max trick
                draws = seeds.uniform(seeds.key(keys), logits[0].numel()).view_as(logits)
                logits = logits - temperature * draws.log().neg().log()
            chunks[..., self.discrete] = logits.argmax(-1).float()
        tokens = self._tokens(outputs, values, chunks, temperature, entropy=False) if temperature else {}
        return Decisions(chunks, inputs | {"chunk": chunks}, self._lengths(chunks), tokens)

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        assert isinstance(chunks, Tensor)
        labels = chunks.clamp(-_LARGEST_LABEL, _LARGEST_LABEL) if self._is_squashed else chunks
        return Decisions(chunks, self.prepare(obs) | {"chunk": labels}, self._lengths(chunks), {})

    def inputs_as_sampled(self, obs: Columns, chunks: Column) -> Columns:
        return self.prepare(obs) | {"chunk": chunks}

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        tokens = self._tokens(*self._predicted(inputs), inputs["chunk"], temperature, entropy)
        return {name: Ragged.of(column, self._lengths(inputs["chunk"])) for name, column in tokens.items()}

    def measurements(self, inputs: Columns) -> Tensor | None:
        return inputs.get("state")

    def squashed_actor(self) -> SquashedActor:
        return SquashedActor(self._env_spec, self.max_tokens, self._means_and_log_stds, self.build_q_encoder)

    def _means_and_log_stds(self, inputs: Columns) -> tuple[Tensor, Tensor]:
        outputs, _ = self._predicted(inputs)
        return self._means(outputs).flatten(1), self._log_stds(outputs).flatten(1)

    @torch.no_grad()
    def build_q_encoder(self) -> CriticEncoder:
        """Encode all that `prepare` keeps. Override it to give SAC's critics another encoder."""
        return ObservationEncoder(self.prepare(blank_observation(self._env_spec.shapes, self.log_std.device)))

    def _lengths(self, chunks: Tensor) -> Tensor:
        return torch.full((len(chunks),), self.max_tokens, device=chunks.device)

    def _predicted(self, inputs: Columns) -> tuple[Tensor, Tensor | None]:
        # A policy that names its blocks has those compiled. The others are small, and are compiled whole.
        whole = self.compiler.enabled and not self.blocks()
        pair = self.compiler.call(self.predict, inputs) if whole else self.predict(inputs)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise UserError("`predict` must give a pair: the outputs, and the values or None.")
        outputs, values = pair
        if outputs.shape[1:] != (self.outputs,):
            raise UserError(f"`predict` gave {list(outputs.shape)}, but must give self.outputs={self.outputs} a row.")
        if values is not None and values.shape != (len(outputs), self.shape[0]):
            raise UserError(
                f"`predict` gave values of {list(values.shape)}, but must give spec.chunk={self.shape[0]} a row."
            )
        return outputs, values

    def _means(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.max_tokens].float().unflatten(1, self.shape)

    def _log_stds(self, outputs: Tensor) -> Tensor:
        if not self._is_squashed:
            return self.log_std
        return (self.log_std + outputs[:, self.max_tokens :].float().unflatten(1, self.shape)).clamp(*_LOG_STD_RANGE)

    def _logits(self, outputs: Tensor) -> Tensor:
        logits = outputs[:, self.max_tokens :].float().unflatten(1, (self.shape[0], *self.barred.shape))
        return logits.masked_fill(self.barred, -1e9)

    def _tokens(
        self, outputs: Tensor, values: Tensor | None, chunks: Tensor, temperature: float, entropy: bool
    ) -> Columns:
        log_std = self._log_stds(outputs) + math.log(temperature)
        unsquashed = chunks.atanh() if self._is_squashed else chunks
        tokens = {"logprob": normal.logprob(unsquashed - self._means(outputs), log_std)}
        if self._is_squashed:
            tokens["logprob"] = tokens["logprob"] - (-chunks.square()).log1p()
        if entropy:  # A squashed policy's is that of its Gaussian, before tanh.
            tokens["entropy"] = normal.entropy(log_std).expand_as(chunks)
        if len(self.discrete):
            logprobs = (self._logits(outputs) / temperature).log_softmax(-1)
            chosen = logprobs.gather(-1, chunks[..., self.discrete, None].long())[..., 0]
            choice = {"logprob": chosen, "entropy": -(logprobs.exp() * logprobs).sum(-1)}
            tokens = {name: column.index_copy(2, self.discrete, choice[name]) for name, column in tokens.items()}
        if values is not None:
            tokens["value"] = values.float()[..., None].expand_as(chunks)
        return {name: column.flatten() for name, column in tokens.items()}
