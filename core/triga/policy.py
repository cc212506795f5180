"""What the engine and the trainer ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from triga.ragged import Column, Columns, concat, move, offsets_of, take
from triga.truncation import Truncation
from triga.tuning.blocks import compile_blocks
from triga.tuning.compiler import Compiler
from triga_envs import Spec, UserError


class Decisions(NamedTuple):
    """One decision for each observation. Its tokens are shared equally among the actions of its chunk."""

    chunks: Column
    """The actions that the environment is to run, a chunk for each decision."""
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


class Request(NamedTuple):
    """Observations that wait in an engine for their decisions."""

    ticket: int
    obs: Columns
    keys: Tensor
    temperature: float


class Batcher(Protocol):
    """Works on many requests at once, a little at a time, so that others can join and the weights can change."""

    def __len__(self) -> int:
        """Return the number of requests that it has not answered yet."""
        ...

    def add(self, request: Request) -> None: ...

    def advance(self, version: int) -> dict[int, Decisions]:
        """Do some work with the weights of this version. Return the answers that are then whole, by their tickets."""
        ...

    def interrupt(self) -> None:
        """Keep the sampled tokens, and forget what the weights computed from them, since the weights may change."""
        ...


class SharedPrefixes(NamedTuple):
    """Which prefix each decision has, and how long that is. A micro-batch holds a shared prefix only once.

    Both fields are [decisions].
    """

    ids: Tensor
    """A number for each decision's prefix, which is equal for decisions that begin alike."""
    lengths: Tensor
    """The number of tokens in each decision's prefix. They are part of its `Policy.cost`."""


class ModelFlops(NamedTuple):
    """The operations that each decision needs, without padding or recomputation. Both are [decisions]."""

    update: Tensor
    """The operations in each forward and backward pass."""
    frozen: Tensor
    """The operations in the frozen layers, which need to run only once a step."""


class CriticEncoder(nn.Module):
    """Turns a policy's inputs into the [decisions, features] from which Q-networks work."""

    features: int

    def adapt(self, inputs: Columns) -> None:
        """Update running statistics, as `Policy.adapt` does."""


class SquashedActor(NamedTuple):
    """What SAC trains: a normal distribution, squashed by tanh. A decision's inputs hold what it chose, as `chunk`."""

    spec: Spec
    action_size: int
    """How many numbers it chooses in each decision."""
    normal: Callable[[Columns], tuple[Tensor, Tensor]]
    """From inputs to the means and the logarithms of the standard deviations, each [decisions, action size]."""
    critic_encoder: Callable[[], CriticEncoder]
    """Builds a new encoder for those inputs, which shares no weights with the actor."""


class Policy(nn.Module, ABC):
    """A model that decides, and scores its decisions again. Plain synchronous code, always in eval mode.

    A token's `value` estimates the return from just before it. A policy with one estimate for each decision or
    action repeats it. Parameters under `value_head` train at `optim.value_lr`.
    """

    max_tokens: int
    """The most tokens that a decision can have."""
    rows_alone: int | None = None
    """Another name for `eval_batch_size`."""
    shares_groups = False
    """Whether a group's decisions cost less together. Micro-batches then keep groups whole where they can."""
    packs_prefixes = False
    """Whether a micro-batch is one row without padding, which holds each of its `shared_prefixes` once."""
    scores_from_host = False
    """Whether `score` takes its inputs on the host, to lay them out there before it moves them."""
    host_columns: tuple[str, ...] = ()
    """The observations and inputs that `act` and `score` take on the host, where reading them does not wait."""
    compiler = Compiler(enabled=False)
    """The policy's `torch.compile` wrapper, which is enabled while it is on the tuned path."""

    @property
    def eval_batch_size(self) -> int | None:
        """If this is set, an evaluation decides in batches of exactly this many rows on a GPU, and of one on a CPU.

        Kernels round differently for different batch sizes, so its records would otherwise depend on `env.num_envs`.
        """
        return self.rows_alone

    @eval_batch_size.setter
    def eval_batch_size(self, rows: int | None) -> None:
        self.rows_alone = rows

    @abstractmethod
    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        """Sample, drawing only from `keys` (see `triga.seeds`). Temperature 0 takes the most likely action."""

    def act_truncated(self, obs: Columns, keys: Tensor, temperature: float, truncation: Truncation) -> Decisions:
        """Sample from only the likeliest tokens. A policy needs this only if its workload has `eval.top_p`."""
        raise NotImplementedError

    def batcher(self, most_decisions: int) -> Batcher | None:
        """Return its own `Batcher`, if its decisions take many steps. Otherwise an engine merges calls to `act`."""
        return None

    @abstractmethod
    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        """Turn an expert's chunks into this policy's decisions, so that they can be imitated.

        For a loss that draws noise, give an input named `key`. The trainer fills it afresh for every update.
        """

    def inputs_as_sampled(self, obs: Columns, chunks: Column) -> Columns:
        """Return the inputs that score another policy's chunks exactly as they are, for a teacher."""
        return self.encode(obs, chunks).inputs

    def augment_demonstrations(self, obs: Columns, keys: Tensor) -> Columns:
        """Return what `encode` gets of demonstrations that will be trained on. Any random change draws from `keys`."""
        return obs

    @abstractmethod
    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        """Score decisions again.

        Return ragged float32 columns with a row of tokens for each: `logprob`, `value` with a critic, and `entropy` if
        it is asked for.
        """

    def forward(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        return self.score(inputs, temperature, entropy)

    def squashed_actor(self) -> SquashedActor:
        """Return the part of the policy that SAC trains."""
        raise UserError(f"SAC cannot train a {type(self).__name__}, which has no `squashed_actor`.")

    def cost(self, inputs: Columns) -> Tensor | int:
        """Return the tokens that scoring each decision takes, which count against `trainer.microbatch_tokens`."""
        return self.max_tokens

    def shared_prefixes(self, inputs: Columns) -> SharedPrefixes | None:
        """Return the prefixes that decisions share, if this policy packs each of them only once into a micro-batch."""
        return None

    def continues(self, inputs: Columns) -> Tensor | None:
        """Return [decisions], true for those that extend the one before, as a conversation's turns do.

        Such a run is scored as one sequence, which costs what its last decision does alone.
        """
        return None

    def model_flops(self, inputs: Columns) -> ModelFlops | None:
        """Count the arithmetic of scoring these decisions, for `perf/mfu`."""
        return None

    def to_device(self, columns: Columns, device: torch.device) -> Columns:
        """Move observations or inputs to where the policy takes them."""
        on_host = {name: column for name, column in columns.items() if name in self.host_columns}
        others = {name: column for name, column in columns.items() if name not in on_host}
        return move(others, device) | move(on_host, "cpu")

    def use_compiler(self, compiler: Compiler) -> None:
        """Take the tuned path. By default, that compiles the `blocks`."""
        self.compiler = compiler
        compile_blocks(self.blocks(), compiler)

    def free_graphs(self) -> None:
        """Free any CUDA graphs, and the caches that they use, because the weights are about to move."""
        return

    def autocast_weights(self) -> set[nn.Parameter]:
        """Return the weights that mixed precision rounds before each use. A separate engine holds them in 16 bits.

        Those of them that do not train must never change.
        """
        return set()

    def blocks(self) -> Sequence[nn.Module]:
        """Return the repeated layers, which are sharded, compiled and recomputed one by one.

        Every rank must run them all.
        """
        return ()

    def frozen_modules(self) -> Sequence[nn.Module]:
        """Return the modules that `frozen_features` runs. Every rank holds them whole, so they hold no `blocks`."""
        return self.trunk()

    def frozen_features(self, inputs: Columns) -> Columns:
        """Return the frozen modules' outputs, a row for each decision. `score` uses them if they are in its inputs."""
        return self.digest(inputs)

    def trunk(self) -> Sequence[nn.Module]:
        """A subclass may override this in place of `frozen_modules`."""
        return ()

    def digest(self, inputs: Columns) -> Columns:
        """A subclass may override this in place of `frozen_features`."""
        return {}

    def pretrained(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the pretrained weights that were left on the `meta` device.

        A policy that is built for the `meta` device may leave parameters there, so that no rank holds them all.

        This yields their values, a few at a time, under the names of `named_parameters` and `named_buffers`.
        """
        yield from ()

    def measurements(self, inputs: Columns) -> Tensor | None:
        """Return the input that holds [decisions, features] of unbounded sensor readings, to be checked for spikes."""
        return None

    def adapt(self, inputs: Columns) -> None:
        """Update running statistics, for a policy that learns from scratch. One that is trained must keep them.

        It is called before a warm-up. Without one, it is called between steps, so that sampler and trainer agree.
        """

    def tensors(self) -> dict[str, Tensor]:
        """Return all the tensors that training changes, by the names that checkpoints and engines use."""
        stored = self.state_dict().keys()
        trainable = {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}
        return trainable | {name: tensor for name, tensor in self.named_buffers() if name in stored}


def matrices_in(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {weight for module in modules for weight in module.parameters() if weight.dim() > 1}


def flops_per_token(weights: Iterable[Tensor], *, backward: bool) -> int:
    """Count the operations that one token takes in these weights.

    A weight of a matrix costs two operations forward, two for its input's gradient, and two for its own.
    """
    matrices = [weight for weight in weights if weight.dim() > 1]
    if not backward:
        return sum(2 * weight.numel() for weight in matrices)
    return sum((6 if weight.requires_grad else 4) * weight.numel() for weight in matrices)
