"""The `reward` section of a recipe."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from triga.config import user_functions
from triga.config.schema import Natural, NonNegative, Positive, within
from triga_envs.errors import suggest
from triga_reasoning.grader.places import NAMED_PLACES

GRADER = "grader"


@dataclass
class RewardConfig:
    """The `reward` section: what scores a completion."""

    function: Any = None
    """The reward: your function as `FILE.py:NAME`, written as for verl or TRL; `grader`; or a list of those.
    Unset, it is the grader's 1 or 0."""
    weights: list[float] | None = None
    """The weight of each of `reward.function`'s entries in their sum. Unset, all are 1."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for each reward function that takes them."""
    success_at: float | None = 1.0
    """An episode is a success if the first reward function scores at least this. That holds only if no function
    returns an `acc`, and `grader` is not among them. With `null`, the grader always decides."""
    overlong_tokens: Natural = 0
    """DAPO's length penalty grows from 0 over this many tokens before the most that the model may write. At 0 there is
    none."""
    overlong_penalty: NonNegative = 1.0
    """What the length penalty takes from the reward of a completion of the greatest length."""
    processes: Natural = 2
    """The number of processes that run the reward functions which are not `async`. With 0 they run in the env worker,
    and hold it up."""
    answer: str = "auto"
    """Where the grader finds the answer: `marked` by the last box or #### line, on the `last_line`, between `<answer>`
    `tags`, the `whole` completion, or in the first group of a regular expression. `auto` is `marked`, but first looks
    where verl does for the row's `data_source`."""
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
        if self.answer not in NAMED_PLACES and not _has_group(self.answer):
            hint = suggest(self.answer, NAMED_PLACES)
            yield f"reward.answer={self.answer} is neither a choice, nor a regular expression with a (group). {hint}"
        for part in (part for part in self.parts if part != GRADER):
            yield from user_functions.validate("reward.function", part)


def _has_group(pattern: str) -> bool:
    try:
        return re.compile(pattern).groups > 0
    except re.error:
        return False
