"""The settings of RECAP."""

from dataclasses import dataclass
from typing import Annotated

from triga.config.algorithm.base import AlgorithmConfig, Collecting, Family
from triga.config.schema import Count, Fraction, within


@dataclass
class RecapConfig(AlgorithmConfig):
    """The settings of `algorithm=recap`."""

    gamma: Fraction = 0.99
    """The discount for each environment step, also inside a chunk."""
    lookahead: Count = 5
    """The number of decisions whose real rewards count in an advantage, before the value function takes over."""
    good_share: Annotated[float, within(0.01, 0.99)] = 0.3
    """The share of each task's decisions that are marked good, by their advantage. A person's correction always is."""
    value_updates: Count = 500
    """The number of updates in which each of the two value functions is fitted, whenever there are new episodes."""
    updates: Count = 500
    """The number of updates of the policy in each step. Each takes `optim.minibatch_decisions`, or 256."""

    @property
    def family(self) -> Family:
        return "recap"

    @property
    def implementation(self) -> str:
        return "triga.algorithms.recap:Recap"

    def collecting(self, has_teacher: bool) -> Collecting:
        return Collecting(keeps_observations=True, corrections="stored")

    @property
    def replays(self) -> bool:
        return True
