"""What a trainer asks of an algorithm, and what it offers to one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from triga.batch import Batch
from triga.config import Config, user_functions
from triga.device import Compute
from triga.policy import Policy
from triga.ragged import Columns
from triga.training import store
from triga.training.loader import Balance, MicrobatchLoader, Scores
from triga.training.optimizer import Optimizer
from triga.training.replay import ReplayBuffer
from triga_envs import UserError

Terms = dict[str, Tensor]
"""Scalars by the names of their metrics. Each is summed over micro-batches and ranks, and averaged over updates."""

LossFn = Callable[[Scores, Tensor], tuple[Tensor, Terms]]
"""Takes a micro-batch's scores, and the indices of its decisions among the update's. Returns its share of the loss,
and of the terms. Shares are added up, so divide by the size of the whole update, and not of the micro-batch."""


class Scoring(NamedTuple):
    """What an algorithm asks of `Policy.score`."""

    temperature: float = 1.0
    entropy: bool = False
    values: bool = False


class Learner(Protocol):
    """What the trainer offers to its algorithm. All ranks must make the same calls, in one order."""

    @property
    def policy(self) -> Policy: ...

    @property
    def compute(self) -> Compute: ...

    @property
    def lr_scale(self) -> float:
        """The schedule's factor on the learning rates, in this step."""
        ...

    def loader(self, batch: Batch, passes: int = 1, balance: Balance | None = None) -> MicrobatchLoader:
        """Divide a batch among the ranks, for this many passes over it."""
        ...

    def minibatches(self, loader: MicrobatchLoader) -> list[Tensor]:
        """Return the decisions of each update, for `optim.epochs` shuffles in parts of `optim.minibatch_decisions`."""
        ...

    def balance(self, has_no_gradient: Tensor | None = None) -> Balance:
        """Describe those `minibatches` to `loader`, which then gives each rank an equal share of each."""
        ...

    def score(self, loader: MicrobatchLoader, *, reference: bool = False, values: bool = False) -> Scores:
        """Return the log-probs of all the batch's tokens, and if asked their values, on every rank's host.

        With `reference`, they are those of the policy from before RL, which is kept only if `algorithm.kl_coef` is set.
        """
        ...

    def update(
        self,
        loader: MicrobatchLoader,
        decisions: Tensor,
        loss_fn: LossFn,
        *,
        critic_only: bool = False,
        check: Callable[[Terms], None] | None = None,
    ) -> Terms:
        """Make one update of the policy from these decisions, a micro-batch at a time. Return this rank's terms.

        `check` sees the terms before the gradient is applied, and may raise, or take some out.
        """
        ...

    def apply_gradients(self, terms: Terms) -> None:
        """Make one update from the gradients that a policy which is not sharded has been given directly."""
        ...

    def sum_over_replicas(self, share: Tensor) -> Tensor:
        """Add up a tensor on the host, of which each copy of the policy has its own share."""
        ...


class Algorithm(ABC):
    """How a batch changes the policy. Each rank of the trainer has one, and all of them get the same batches.

    Whatever is in `networks`, `optimizers` and `buffer` is saved with the run, and restored when it resumes. Each rank
    holds those whole.
    """

    scoring: Scoring | None = Scoring()
    """It is None for an algorithm that runs the policy by itself, and never calls `Learner.score` or `update`."""

    def __init__(self, config: Config, learner: Learner) -> None:
        self.config, self.learner = config, learner
        self.networks = nn.ModuleDict()
        """Its networks beside the policy, on the learner's device."""
        self.optimizers: dict[str, Optimizer] = {}
        self.buffer: ReplayBuffer | None = None

    @abstractmethod
    def train_step(self, batch: Batch, step: int) -> dict[str, float]:
        """Make a step's updates, and return any metrics besides their terms. Steps count from 1."""

    def after_warm_up(self, demonstrations: Batch) -> None:
        """Take note of the demonstrations that the policy has just imitated."""
        return

    def after_restore(self) -> None:
        """Work out again whatever follows from the state that a checkpoint has just filled."""
        return

    def adapt(self, inputs: Columns) -> None:
        """Update any running statistics of its own, when the policy does. See `KeepsStatistics`."""
        return

    def state(self) -> dict[str, Tensor]:
        """Return the tensors of its networks and optimisers, by the names that a checkpoint has for them."""
        tensors: dict[str, Tensor] = {**dict(self.networks.named_parameters()), **dict(self.networks.named_buffers())}
        for name, optimizer in self.optimizers.items():
            tensors |= {f"optimizers/{name}/{key}": tensor for key, tensor in optimizer.state().items()}
        return tensors

    def load_state(self, pieces: Mapping[str, list[Tensor]]) -> None:
        for name, optimizer in self.optimizers.items():
            prefix = f"optimizers/{name}/"
            optimizer.allocate(key.removeprefix(prefix) for key in pieces if key.startswith(prefix))
        store.fill(self.state(), pieces)


def build(config: Config, learner: Learner) -> Algorithm:
    """Build the user's own algorithm, if there is one, and otherwise the one that the settings are for."""
    settings = config.algorithm
    if not settings.id:
        return resolve_name(settings.implementation)(config, learner)
    kind = user_functions.load("algorithm.id", settings.id)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)) or inspect.isabstract(kind):
        raise UserError(
            f"algorithm.id={settings.id} must be a subclass of triga.algorithms.Algorithm with a train_step."
        )
    try:
        inspect.signature(kind).bind(config, learner, **settings.kwargs)
    except TypeError as error:
        raise UserError(f"algorithm.id: {kind.__name__}(config, learner, **algorithm.kwargs) fails: {error}.") from None
    built = kind(config, learner, **settings.kwargs)
    if not hasattr(built, "optimizers"):
        raise UserError(f"algorithm.id: {kind.__name__}.__init__ must call super().__init__(config, learner).")
    for name in (name for name, optimizer in built.optimizers.items() if not isinstance(optimizer, Optimizer)):
        raise UserError(f"algorithm.id: optimizers[{name!r}] must be a triga.algorithms.Optimizer, to be saved.")
    return built


def likelihood_loss(loader: MicrobatchLoader, decisions: Tensor) -> LossFn:
    """Return the loss of plain imitation: the mean of the negated log-probs of these decisions' tokens."""
    weight = 1 / int(loader.lengths[decisions].sum())

    def loss_fn(scores: Scores, rows: Tensor) -> tuple[Tensor, Terms]:
        loss = (weight * -scores.logprob).sum()
        return loss, {"loss/policy": loss}

    return loss_fn
