"""What the settings of every algorithm tell the rest of a run, before the algorithm itself is loaded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from triga.config import user_functions

Family = Literal["policy gradient", "imitation", "distillation", "dagger", "recap", "sac", "dsrl"]
"""The algorithms of one family all ask the same of a policy."""


@dataclass(frozen=True)
class Collecting:
    """The data that an algorithm asks for. It is all that the runner and the collectors know of the algorithm."""

    expert_acts: bool = False
    """Whether the environment's expert acts in training episodes, in place of the policy."""
    labels: Literal["expert", "teacher"] | None = None
    """Who says what the policy should have done. A batch then holds those labels, and not what the policy did."""
    expert_share: Callable[[int], float] | None = None
    """With `labels`, the share of the decisions in which the label is run in place of the policy's own chunk, given
    the version of the policy's weights."""
    teacher_scores: bool = False
    """Whether the teacher gives its log-prob for each token that the policy samples."""
    final_observations: bool = False
    """Whether a truncated episode ends with one more decision, which runs no action, and holds its last observation."""
    keeps_observations: bool = False
    """Whether a batch's inputs are the observations as they came, with the `chunk` that ran."""
    corrections: Literal["left out", "stored", "labels"] = "left out"
    """What becomes of a decision in which a person took over. Under `stored`, any decision holds what really ran."""
    compares_groups: bool = False
    """Whether only the differences within a group count, so that a group of equal returns teaches nothing."""
    resample_rounds: int = 0
    """The most further rounds of collection that replace such groups."""

    @property
    def asks_teacher(self) -> bool:
        return self.teacher_scores or self.labels == "teacher"


@dataclass
class AlgorithmConfig:
    """The base of the `algorithm` section."""

    name: str
    id: str | None = None
    """An `Algorithm` of your own, as `FILE.py:NAME`, that learns from the data which this one would get. See
    examples/own_algorithm.py."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for the constructor of `algorithm.id`."""

    @property
    def family(self) -> Family:
        raise NotImplementedError

    @property
    def implementation(self) -> str:
        """`module:Class` of the `triga.training.algorithm.Algorithm` that these settings are for."""
        raise NotImplementedError

    def collecting(self, has_teacher: bool) -> Collecting:
        raise NotImplementedError

    @property
    def critic(self) -> bool:
        """Whether the policy needs a value head."""
        return False

    @property
    def imitates(self) -> bool:
        """Whether the policy only ever imitates demonstrations, and never samples in training."""
        return self.family == "imitation"

    @property
    def fits_labels(self) -> bool:
        """Whether the policy is trained by its imitation loss."""
        return self.family in ("imitation", "dagger", "recap")

    @property
    def replays(self) -> bool:
        """Whether it keeps a replay buffer."""
        return False

    @property
    def keeps_reference(self) -> bool:
        """Whether the trainer keeps the policy from before RL, for a KL penalty."""
        return False

    @property
    def shards_policy(self) -> bool:
        """Whether several ranks divide the policy among them. Otherwise each holds all that trains."""
        return True

    def paths(self) -> dict[str, str | None]:
        """Return the keys of this section that name a file."""
        return {"algorithm.id": self.id.rpartition(":")[0]} if self.id else {}

    def validate(self) -> Iterator[str]:
        if self.id:
            yield from user_functions.validate("algorithm.id", self.id)
        elif self.kwargs:
            yield "algorithm.kwargs are for an algorithm of your own. Set algorithm.id, or leave them out."

    def unused_keys(self) -> Iterator[str]:
        """Yield the options that have no effect, given the others."""
        yield from ()
