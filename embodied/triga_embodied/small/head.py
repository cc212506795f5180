"""What a small policy asks of its action head."""

import math
from abc import ABC, abstractmethod

from torch import Tensor

from triga import UserError
from triga.policy import Policy
from triga.ragged import Columns
from triga_envs import Spec


class Head(ABC):
    """The part of a small policy that turns a network's [decisions, outputs] into chunks, and scores them.

    A token is one dimension of one action.

    A head is no module. It keeps its weights on its policy, so that checkpoints name them as the policy's own.
    """

    outputs: int
    """How many numbers it takes from the network for each decision."""

    def __init__(self, policy: Policy, spec: Spec) -> None:
        self._policy = policy
        self.shape = (spec.chunk, *spec.action_shape)
        self.tokens = math.prod(self.shape)

    @abstractmethod
    def decide(self, outputs: Tensor, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        """Return the chunks, the further columns that score them again, and at a temperature what `score` gives."""

    @abstractmethod
    def imitation_columns(self, chunks: Tensor) -> Columns:
        """Return the further columns that score demonstrated chunks."""

    @abstractmethod
    def score(self, outputs: Tensor, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        """Return the `logprob` and, if asked, the `entropy`, each as [decisions, chunk, dimensions]."""

    def adapt(self, inputs: Columns) -> None:
        """Update any statistics of its own, as `KeepsStatistics` does."""
        return


def refuse_choices(spec: Spec, head: str) -> None:
    if any(spec.choices):
        raise UserError(
            f"policy.head={head} needs actions that are real numbers, and {spec.tasks[0]} takes choices. Use "
            "policy.head=gaussian."
        )
