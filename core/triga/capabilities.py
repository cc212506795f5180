"""What a policy may offer beyond `Policy`'s own members. Each protocol is optional, and is found by its methods."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn

from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns
from triga.truncation import Truncation
from triga_envs import Spec

IS_BAD = "is_bad"
"""The name of RECAP's mark among the observations, as [decisions] booleans."""


class Request(NamedTuple):
    """Observations that wait in an engine for their decisions."""

    ticket: int
    obs: Columns
    keys: Tensor
    temperature: float


class Batcher(Protocol):
    """What works on many requests at once, a little at a time, so that others can join and the weights can change."""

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
    """The prefixes that decisions have in common.

    Which prefix each decision has, and how long that is. A micro-batch holds a shared prefix only once.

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
    """A network that turns a policy's inputs into the [decisions, features] from which Q-networks work."""

    features: int

    def adapt(self, inputs: Columns) -> None:
        """Update running statistics, as `KeepsStatistics.adapt` does."""


class SquashedActor(NamedTuple):
    """What SAC trains: a normal distribution, squashed by tanh. A decision's inputs hold what it chose, as `chunk`."""

    spec: Spec
    action_size: int
    """How many numbers it chooses in each decision."""
    normal: Callable[[Columns], tuple[Tensor, Tensor]]
    """From inputs to the means and the logarithms of the standard deviations, each [decisions, action size]."""
    critic_encoder: Callable[[], CriticEncoder]
    """Builds a new encoder for those inputs, which shares no weights with the actor."""


@runtime_checkable
class HasBatcher(Protocol):
    """A policy whose decisions take many steps. For any other, an engine merges calls to `act`."""

    def batcher(self, most_decisions: int) -> Batcher | None: ...


@runtime_checkable
class TruncatesSampling(Protocol):
    """A policy that can sample from only its likeliest tokens, as `eval.top_p` asks."""

    def act_truncated(self, obs: Columns, keys: Tensor, temperature: float, truncation: Truncation) -> Decisions: ...


@runtime_checkable
class AugmentsDemonstrations(Protocol):
    """A policy that changes demonstrations at random before it imitates them."""

    def augment_demonstrations(self, obs: Columns, keys: Tensor) -> Columns:
        """Return what `encode` gets of demonstrations that will be trained on. Any random change draws from `keys`."""
        ...


@runtime_checkable
class ScoresGivenChunks(Protocol):
    """A policy whose `encode` changes chunks, and which as a teacher must score them as they were sampled."""

    def inputs_as_sampled(self, obs: Columns, chunks: Column) -> Columns: ...


@runtime_checkable
class HasSquashedActor(Protocol):
    """A policy that SAC can train."""

    def squashed_actor(self) -> SquashedActor: ...


@runtime_checkable
class LearnsFromMarks(Protocol):
    """A policy that RECAP can train. Its `encode` heeds `IS_BAD`, and a good decision is one with no mark at all."""

    env_spec: Spec

    def build_value_encoder(self) -> CriticEncoder:
        """Build a new encoder of the observations that it reads, which shares no weights with it."""
        ...


@runtime_checkable
class ScoresSequences(Protocol):
    """A policy whose decisions share work, because they begin alike."""

    shares_groups: bool
    """Whether a group's decisions cost less together. Micro-batches then keep groups whole where they can."""
    packs_prefixes: bool
    """Whether a micro-batch is one row without padding, which holds each of its `shared_prefixes` once."""

    def shared_prefixes(self, inputs: Columns) -> SharedPrefixes:
        """Return the prefixes that decisions share."""
        ...

    def continues(self, inputs: Columns) -> Tensor:
        """Return [decisions], true for those that extend the one before, as a conversation's turns do.

        Such a run is scored as one sequence, which costs what its last decision does alone.
        """
        ...


@runtime_checkable
class CountsFlops(Protocol):
    """A policy that can count the arithmetic of scoring, for `perf/mfu`."""

    def model_flops(self, inputs: Columns) -> ModelFlops: ...


@runtime_checkable
class HasFrozenModules(Protocol):
    """A policy with modules that never train. Every rank holds them whole, so they hold no `blocks`."""

    def frozen_modules(self) -> Sequence[nn.Module]: ...


@runtime_checkable
class CachesFrozenFeatures(Protocol):
    """A policy whose frozen modules' outputs a trainer may keep between its passes over a batch."""

    def frozen_features(self, inputs: Columns) -> Columns:
        """Return those outputs, a row for each decision. `score` uses them if they are in its inputs."""
        ...


@runtime_checkable
class LoadsLazily(Protocol):
    """A policy that leaves its parameters on the `meta` device if it is built there, so that no rank holds them all."""

    def pretrained(self) -> Iterator[tuple[str, Tensor]]:
        """Yield their values, a few at a time, under the names of `named_parameters` and `named_buffers`."""
        ...


@runtime_checkable
class HasAutocastWeights(Protocol):
    """A policy with weights that mixed precision rounds before each use. A separate engine holds them in 16 bits."""

    def autocast_weights(self) -> set[nn.Parameter]:
        """Return those weights. Any of them that does not train must never change."""
        ...


@runtime_checkable
class HoldsGraphs(Protocol):
    """A policy that captures CUDA graphs as it acts."""

    def free_graphs(self) -> None:
        """Free them, and the caches that they use, because the weights are about to move."""
        ...


@runtime_checkable
class HasMeasurements(Protocol):
    """A policy that reads unbounded sensors, whose readings are checked for spikes."""

    def measurements(self, inputs: Columns) -> Tensor | None:
        """Return the input that holds them, as [decisions, features], if these inputs have it."""
        ...


@runtime_checkable
class KeepsStatistics(Protocol):
    """A policy that normalises its inputs by running statistics, while it learns from scratch."""

    def adapt(self, inputs: Columns) -> None:
        """Update them before a warm-up. Without one, it is called between steps, so that sampler and trainer agree."""
        ...


def frozen_modules(policy: Policy) -> Sequence[nn.Module]:
    return policy.frozen_modules() if isinstance(policy, HasFrozenModules) else ()


def autocast_weights(policy: Policy) -> set[nn.Parameter]:
    return policy.autocast_weights() if isinstance(policy, HasAutocastWeights) else set()


def packs_prefixes(policy: Policy) -> bool:
    return isinstance(policy, ScoresSequences) and policy.packs_prefixes


def free_graphs(policy: Policy) -> None:
    if isinstance(policy, HoldsGraphs):
        policy.free_graphs()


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
