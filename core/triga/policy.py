"""What the engine and the trainer ask of every model. `triga.capabilities` has what only some offer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triga.compilation.blocks import compile_blocks
from triga.compilation.compiler import Compiler
from triga.ragged import Column, Columns, concat, move, offsets_of, take

NOISE_KEYS = "key"
"""The input in which an imitation loss that draws noise gets its keys. The trainer fills it afresh for every update."""


class Decisions(NamedTuple):
    """One decision for each observation. Its tokens are shared equally among the actions of its chunk."""

    chunks: Column
    """The actions that the environment is to run: [decisions, spec.chunk, *spec.action_shape], or ragged token ids."""
    inputs: Columns
    """The columns that `Policy.score` needs to score these decisions again."""
    lengths: Tensor
    """[decisions]: the number of tokens in each decision."""
    tokens: Columns
    """[tokens]: `logprob`, and `value` if the policy has a critic. Only sampled decisions need them. If a decision
    can span new weights, each token also has its `version`."""
    version: int = 0
    """The oldest version of the weights that decided. The engine fills it in."""

    def to(self, device: torch.device) -> "Decisions":
        chunks, lengths = self.chunks.to(device), self.lengths.to(device)
        return Decisions(chunks, move(self.inputs, device), lengths, move(self.tokens, device), self.version)

    def between(self, start: int, stop: int) -> "Decisions":
        """Return the decisions from `start` up to `stop`."""
        if (start, stop) == (0, len(self.lengths)):
            return self
        rows = torch.arange(start, stop, device=self.lengths.device)
        first_token, last_token = offsets_of(self.lengths)[[start, stop]].tolist()
        tokens = {name: column[first_token:last_token] for name, column in self.tokens.items()}
        return Decisions(self.chunks[rows], take(self.inputs, rows), self.lengths[rows], tokens, self.version)

    @staticmethod
    def concat(parts: Sequence["Decisions"]) -> "Decisions":
        rows = concat({"chunks": part.chunks, "lengths": part.lengths} for part in parts)
        inputs, tokens = concat(part.inputs for part in parts), concat(part.tokens for part in parts)
        return Decisions(rows["chunks"], inputs, rows["lengths"], tokens, min(part.version for part in parts))


class Policy(nn.Module, ABC):
    """A model that decides, and scores its decisions again. It is plain synchronous code, and always in eval mode.

    A subclass sets `max_tokens`, and writes `act`, `encode` and `score`.

    A token's `value` estimates the return from just before it. A policy with one estimate for each decision or
    action repeats it. A critic's parameters lie under the module `value_head`, and train at `optim.value_lr`.
    """

    max_tokens: int
    """The most tokens that a decision can have."""
    reads: Sequence[str] | None = None
    """The names of the observations that it reads, or None if it may read any."""
    host_columns: tuple[str, ...] = ()
    """The observations and inputs that `act` and `score` take on the host, where reading them does not wait."""
    eval_batch_size: int | None = None
    """If this is set, an evaluation decides in batches of exactly this many rows on a GPU, and of one on a CPU.

    Kernels round differently for different batch sizes, so its records would otherwise depend on `env.num_envs`."""
    compiler = Compiler(enabled=False)
    """The policy's `torch.compile` wrapper, which is enabled while it is on the compiled path."""

    @abstractmethod
    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        """Sample, drawing only from `keys` (see `triga.seeds`). Temperature 0 takes the most likely action."""

    @abstractmethod
    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        """Turn given chunks into this policy's decisions, so that they can be scored.

        Imitation calls it with an expert's chunks, and every run's start-up trial with made-up ones.
        For a loss that draws noise, give an input of whole numbers under the name `NOISE_KEYS`.
        """

    @abstractmethod
    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        """Score decisions again.

        Return ragged float32 columns with a row of tokens for each: `logprob`, `value` with a critic, and `entropy` if
        it is asked for.
        """

    def forward(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        return self.score(inputs, temperature, entropy)

    def cost(self, inputs: Columns) -> Tensor | int:
        """Return the tokens that scoring each decision takes, which count against `trainer.microbatch_tokens`."""
        return self.max_tokens

    def blocks(self) -> Sequence[nn.Module]:
        """Return the repeated layers, which are sharded, compiled and recomputed one by one.

        Every rank must run them all.
        """
        return ()

    def tensors(self) -> dict[str, Tensor]:
        """Return all the tensors that training changes, by the names that checkpoints and engines use."""
        stored = self.state_dict().keys()
        trainable = {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}
        return trainable | {name: tensor for name, tensor in self.named_buffers() if name in stored}

    def use_compiler(self, compiler: Compiler) -> None:
        """Take the compiled path. By default, that compiles the `blocks`."""
        self.compiler = compiler
        compile_blocks(self.blocks(), compiler)

    def scoring_device(self, device: torch.device) -> torch.device:
        """Return where `score` takes its inputs, if the model is on `device`. It may lay them out on the host first."""
        return device

    def to_device(self, columns: Columns, device: torch.device) -> Columns:
        """Move observations or inputs to where the policy takes them."""
        on_host = {name: column for name, column in columns.items() if name in self.host_columns}
        others = {name: column for name, column in columns.items() if name not in on_host}
        return move(others, device) | move(on_host, "cpu")


def is_critic(tensor_name: str) -> bool:
    """Return whether one of a policy's `tensors` belongs to its critic."""
    return tensor_name.startswith("value_head.")
