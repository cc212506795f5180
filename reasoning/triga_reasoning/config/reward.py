"""The `reward` section of a recipe."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from triga.config import user_functions
from triga.config.schema import Natural, Positive, one_of, within

GRADER = "grader"


@dataclass
class RewardConfig:
    function: Any = None
    """The reward: your function as `FILE.py:NAME`, which is called with verl's keywords; `grader`; or a list of those.
    Unset, it is the grader's 1 or 0."""
    weights: list[float] | None = None
    """The weight of each of `reward.function`'s entries in their sum. Unset, all are 1."""
    processes: Natural = 2
    """The number of processes that run the reward functions which are not `async`. With 0 they run in the env worker,
    and hold it up."""
    answer: Annotated[str, one_of("marked", "whole")] = "marked"
    """Where the grader finds the answer. `marked` takes the last box or #### line, and `whole` takes the whole
    completion."""
    grader_timeout_s: Positive = 5.0
    """The seconds that the grader's algebra may spend on one answer. An answer that takes longer counts as wrong."""
    grader_memory_mb: Annotated[int, within(256)] = 1024
    """The megabytes that the grader's algebra may use on one answer."""

    @property
    def parts(self) -> list[str]:
        if self.function is None:
            return [GRADER]
        listed = self.function if isinstance(self.function, list) else [self.function]
        return list(map(str, listed)) or [GRADER]

    def validate(self) -> Iterator[str]:
        if self.weights is not None and (len(self.weights) != len(self.parts) or not math.isfinite(sum(self.weights))):
            yield f"reward.weights={self.weights} must be {len(self.parts)} finite numbers, one for each function."
        for part in (part for part in self.parts if part != GRADER):
            yield from user_functions.validate("reward.function", part)
