"""DSRL's policy: a small actor chooses the noise from which a frozen flow policy starts to denoise."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from triga import capabilities
from triga.capabilities import (
    HasAutocastWeights,
    HasFrozenModules,
    HasMeasurements,
    HasSquashedActor,
    HoldsGraphs,
    KeepsStatistics,
    SquashedActor,
)
from triga.compilation.compiler import Compiler
from triga.device import full_precision, upload
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns, Ragged
from triga_embodied.config import GaussianConfig
from triga_embodied.encoder import ObservationEncoder, blank_observation, shrunk
from triga_embodied.gaussian import GaussianPolicy
from triga_embodied.layers import perceptron
from triga_embodied.steering import SteerableConfig
from triga_envs import Spec

_WORD_BUCKETS = 64


class Steerable(Protocol):
    """A flow policy whose starting noise can be given."""

    reads: Sequence[str]
    steered_dims: int

    def denoise(self, obs: Columns, steering: Tensor, keys: Tensor) -> Tensor:
        """Return a chunk for each observation. Each of its actions starts from the [decisions, steered dims] noise.

        Any further dimensions, which the network pads its actions with, draw from `keys`.
        """
        ...


class NoiseActor(GaussianPolicy, KeepsStatistics):
    """DSRL's actor, which chooses the noise that a flow starts from.

    It sees the flow's cameras at 64 pixels, the state, and which words the instruction has.
    """

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__(GaussianConfig("noise actor", log_std=0.0, squash=True), spec)
        self._shapes = spec.shapes
        self.encoder = ObservationEncoder(self.prepare(blank_observation(spec.shapes, torch.device("cpu"))))
        self.network = perceptron(self.encoder.features, width, self.outputs, nn.ReLU, gain=0.01)

    def prepare(self, obs: Columns) -> Columns:
        def prepared(name: str) -> Tensor:
            if name == "instruction":
                return _bag_of_words(obs[name])
            return shrunk(obs[name], self._shapes[name]) if name.endswith("image") else obs[name].float()

        return {name: upload(prepared(name), self.log_std.device) for name in self._shapes}

    def predict(self, inputs: Columns) -> tuple[Tensor, None]:
        return self.network(self.encoder(inputs)), None

    def adapt(self, inputs: Columns) -> None:
        self.encoder.adapt(inputs)


class Steered(
    Policy, HasAutocastWeights, HasFrozenModules, HasMeasurements, HasSquashedActor, HoldsGraphs, KeepsStatistics
):
    """A frozen flow policy under DSRL's actor.

    A decision's inputs are the actor's, so its `chunk` there is the noise. A token is one action.

    No gradient passes through the flow, so a trainer in a process of its own does not hold it.
    """

    def __init__(self, flow: Policy, settings: SteerableConfig, spec: Spec, *, holds_flow: bool) -> None:
        super().__init__()
        steerable = cast(Steerable, flow)
        self.reads = [name for name in spec.shapes if name in steerable.reads or name == "state"]
        self.max_tokens, self._bound = spec.chunk, settings.steer_bound
        self.host_columns, self.eval_batch_size = flow.host_columns, flow.eval_batch_size
        shapes = {name: spec.shapes[name] for name in self.reads}
        noise_spec = replace(spec, shapes=shapes, action_shape=(steerable.steered_dims,), chunk=1)
        self.actor = NoiseActor(settings.steer_width, replace(noise_spec, choices=(), saturation_limits=()))
        self.flow = flow.requires_grad_(False) if holds_flow else None

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        with full_precision():
            noise = self.actor.act(obs, keys, temperature)
        assert isinstance(noise.chunks, Tensor)
        chunks = cast(Steerable, self.flow).denoise(obs, self._bound * noise.chunks[:, 0], keys)
        tokens = {}
        if temperature:  # The noise's log-prob is shared among the actions.
            logprobs = noise.tokens["logprob"].view(len(keys), -1).sum(1)
            tokens["logprob"] = logprobs.repeat_interleave(self.max_tokens) / self.max_tokens
        return Decisions(chunks, noise.inputs, torch.full_like(keys, self.max_tokens), tokens)

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        raise NotImplementedError("no noise is known to lead to a demonstrated chunk")

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        raise NotImplementedError("only SAC trains a steered policy")

    def squashed_actor(self) -> SquashedActor:
        return self.actor.squashed_actor()

    def tensors(self) -> dict[str, Tensor]:
        return {f"actor.{name}": tensor for name, tensor in self.actor.tensors().items()}

    def measurements(self, inputs: Columns) -> Tensor | None:
        return self.actor.measurements(inputs)

    def adapt(self, inputs: Columns) -> None:
        self.actor.adapt(inputs)

    def frozen_modules(self) -> Sequence[nn.Module]:
        return [] if self.flow is None else [self.flow]

    def autocast_weights(self) -> set[nn.Parameter]:
        return set() if self.flow is None else capabilities.autocast_weights(self.flow)

    def use_compiler(self, compiler: Compiler) -> None:
        self.compiler = compiler
        if self.flow is not None:
            self.flow.use_compiler(compiler)

    def free_graphs(self) -> None:
        if self.flow is not None:
            capabilities.free_graphs(self.flow)


def _bag_of_words(texts: Ragged) -> Tensor:
    """Return [texts, buckets], with a 1 in the bucket that each word's checksum chooses. That tells tasks apart."""
    bags = torch.zeros(len(texts), _WORD_BUCKETS)
    for row, text in enumerate(texts.tuples()):
        bags[row, [zlib.crc32(word) % _WORD_BUCKETS for word in bytes(text).lower().split()]] = 1
    return bags
