"""What the engine and the trainer ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triga.ragged import Column, Columns, move


class Decisions(NamedTuple):
    """One decision for each observation. Its tokens are shared equally among the actions of its chunk."""

    chunks: Column
    """What the environment runs."""
    inputs: Columns
    """What `Policy.score` needs."""
    lengths: Tensor
    """[decisions]: tokens in each."""
    tokens: Columns
    """[tokens]: `logprob`, and `value` if the policy has a critic. Only sampled decisions need them."""
    version: int = 0
    """The weights that decided. The engine fills it in."""

    def to(self, device: torch.device) -> "Decisions":
        chunks, lengths = self.chunks.to(device), self.lengths.to(device)
        return Decisions(chunks, move(self.inputs, device), lengths, move(self.tokens, device), self.version)


class Policy(nn.Module, ABC):
    """A model that decides, and scores its decisions again. Plain synchronous code, always in eval mode.

    A token's `value` estimates the return from just before it. A policy with one estimate for each decision or
    action repeats it. Parameters under `value_head` train at `optim.value_lr`.
    """

    max_tokens: int
    """The most tokens that a decision can have."""
    rows_alone: int | None = None
    """Kernels round differently for different batch sizes. If this is set, an evaluation decides in batches of exactly
    this many rows on a GPU, and of one on a CPU, so that its records do not depend on `env.num_envs`."""
    shares_groups = False
    """Whether a group's decisions cost less together. Micro-batches then keep groups whole where they can."""
    scores_from_host = False
    """Whether `score` takes its inputs on the host, to lay them out there before it moves them."""

    @abstractmethod
    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        """Sample, drawing only from `keys` (see `triga.seeds`). Temperature 0 takes the most likely action."""

    @abstractmethod
    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        """An expert's chunks as if they were this policy's decisions, for imitation.

        For a loss that draws noise, give an input named `key`. The trainer fills it afresh for every update.
        """

    @abstractmethod
    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        """Ragged columns with a row of tokens for each decision: `logprob`, `value` with a critic, and `entropy`
        if asked. All float32."""

    def forward(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        return self.score(inputs, temperature, entropy)

    def cost(self, inputs: Columns) -> Tensor | int:
        """The tokens that scoring each decision takes, against `trainer.microbatch_tokens`."""
        return self.max_tokens

    def blocks(self) -> Sequence[nn.Module]:
        """The repeated layers: the units of sharding and of gradient checkpointing. Every rank must run them all."""
        return ()

    def trunk(self) -> Sequence[nn.Module]:
        """The frozen modules that `digest` runs. Every rank holds them whole, so none of `blocks` lies in them."""
        return ()

    def digest(self, inputs: Columns) -> Columns:
        """The trunk's outputs, a row for each decision. If they are among its inputs, `score` does not compute them."""
        return {}

    def pretrained(self) -> Iterator[tuple[str, Tensor]]:
        """A policy that is built for the `meta` device may leave parameters there, so that no rank holds them all.

        This yields their values, a few at a time, under the names of `named_parameters` and `named_buffers`.
        """
        yield from ()

    def adapt(self, inputs: Columns) -> None:
        """Update running statistics. Called between updates, so that sampler and trainer always agree."""

    def tensors(self) -> dict[str, Tensor]:
        """All that training changes, by the names that checkpoints and engines use."""
        stored = self.state_dict().keys()
        trainable = {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}
        return trainable | {name: tensor for name, tensor in self.named_buffers() if name in stored}
