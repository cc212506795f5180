"""The base of the small policies and of your own."""

from abc import abstractmethod
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from triga import UserError
from triga.capabilities import (
    IS_BAD,
    CriticEncoder,
    HasMeasurements,
    HasSquashedActor,
    ScoresGivenChunks,
    SquashedActor,
)
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns, Ragged
from triga_embodied.config import GaussianConfig, SmallConfig
from triga_embodied.encoder import ObservationEncoder, blank_observation, encoder_of
from triga_embodied.small.flow import FlowHead
from triga_embodied.small.gaussian import GaussianHead
from triga_embodied.small.head import Head
from triga_embodied.small.tokens import TokenHead
from triga_envs import Spec


class SmallPolicy(Policy, HasMeasurements, HasSquashedActor, ScoresGivenChunks):
    """A network that reads an observation once, and the `Head` that turns its outputs into a chunk of actions.

    Subclasses implement `prepare` and `predict`. `features` is how many numbers they make of an observation.
    """

    eval_batch_size = 256

    def __init__(self, config: GaussianConfig, spec: Spec, features: int = 0) -> None:
        super().__init__()
        if len(spec.action_shape) != 1:
            raise UserError(f"policy={config.name} needs an environment whose actions are vectors.")
        self.env_spec = spec
        self._head = self._build_head(config, spec, features)
        self.shape, self.max_tokens, self.steered_dims = self._head.shape, self._head.tokens, spec.action_shape[0]
        self.outputs = self._head.outputs
        """How many numbers `predict` gives for each decision."""

    def _build_head(self, config: GaussianConfig, spec: Spec, features: int) -> Head:
        if not isinstance(config, SmallConfig) or config.head == "gaussian":
            return GaussianHead(self, config, spec)
        return FlowHead(self, config, spec, features) if config.head == "flow" else TokenHead(self, spec)

    def _actor(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Return the layers from features to outputs. A flow head has its own, and takes the features as they are."""
        return nn.Identity() if isinstance(self._head, FlowHead) else build()

    @abstractmethod
    def prepare(self, obs: Columns) -> Columns:
        """Turn observations into the inputs of `predict`. Frozen layers run here, once for each observation."""

    @abstractmethod
    def predict(self, inputs: Columns) -> tuple[Tensor, Tensor | None]:
        """Return the outputs, as [decisions, self.outputs], and a critic's [decisions, chunk] values or None."""

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        inputs = self.prepare(obs)
        outputs, values = self._predicted(inputs)
        chunks, chosen, tokens = self._head.decide(outputs, keys, temperature)
        tokens = self._end_to_end(tokens, values) if temperature else {}
        return Decisions(chunks, inputs | chosen, self._lengths(chunks), tokens)

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        assert isinstance(chunks, Tensor)
        labels = self._head.imitation_columns(chunks) | ({IS_BAD: obs[IS_BAD]} if IS_BAD in obs else {})
        return Decisions(chunks, self.prepare(obs) | labels, self._lengths(chunks), {})

    def inputs_as_sampled(self, obs: Columns, chunks: Column) -> Columns:
        return self.prepare(obs) | {"chunk": chunks}

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        outputs, values = self._predicted(inputs)
        tokens = self._end_to_end(self._head.score(outputs, inputs, temperature, entropy), values)
        return {name: Ragged.of(column, self._lengths(outputs)) for name, column in tokens.items()}

    def denoise(self, obs: Columns, steering: Tensor, keys: Tensor) -> Tensor:
        """Let DSRL's actor steer a flow head."""
        return cast(FlowHead, self._head).denoise(self._predicted(self.prepare(obs))[0], steering)

    def measurements(self, inputs: Columns) -> Tensor | None:
        return inputs.get("state")

    def squashed_actor(self) -> SquashedActor:
        return SquashedActor(self.env_spec, self.max_tokens, self._means_and_log_stds, self.build_q_encoder)

    def _means_and_log_stds(self, inputs: Columns) -> tuple[Tensor, Tensor]:
        head, (outputs, _) = cast(GaussianHead, self._head), self._predicted(inputs)
        return head.means(outputs).flatten(1), head.log_stds(outputs).flatten(1)

    @torch.no_grad()
    def build_q_encoder(self) -> CriticEncoder:
        """Encode all that `prepare` keeps. Override it to give SAC's critics another encoder."""
        device = next(self.parameters()).device
        return ObservationEncoder(self.prepare(blank_observation(self.env_spec.shapes, device)))

    def build_value_encoder(self) -> CriticEncoder:
        return encoder_of(self.env_spec.shapes, self.reads)

    def _lengths(self, rows: Tensor) -> Tensor:
        return torch.full((len(rows),), self.max_tokens, device=rows.device)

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

    def _end_to_end(self, tokens: Columns, values: Tensor | None) -> Columns:
        if values is not None:
            tokens = tokens | {"value": values.float()[..., None].expand(-1, *self.shape)}
        return {name: column.flatten() for name, column in tokens.items()}
