"""The `reward` section of a recipe."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from triga import pretrained
from triga.config import user_functions
from triga.config.schema import Count, Natural, NonNegative, Positive, within
from triga_envs.errors import suggest
from triga_reasoning.grader.places import NAMED_PLACES

GRADER, MODEL = "grader", "model"


@dataclass
class RewardConfig:
    """The `reward` section: what scores a completion."""

    function: Any = None
    """The reward: your function as `FILE.py:NAME`, written as for verl or TRL; `grader`; `model`; or a list of
    those. Unset, it is `reward.model`, or else the grader's 1 or 0. It adds to what an environment of your own pays."""
    weights: list[float] | None = None
    """The weight of each of `reward.function`'s entries in their sum. Unset, all are 1."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for each reward function that takes them."""
    success_at: float | None = 1.0
    """An episode is a success if the first reward function scores at least this. That holds only if no function
    returns an `acc`, and `grader` is not among them. With `null`, the grader always decides. An environment or a
    harness that pays a reward, and reports no success, is held to this on that reward."""
    overlong_tokens: Natural = 0
    """DAPO's length penalty grows from 0 over this many tokens before the most that the model may write. At 0 there is
    none."""
    overlong_penalty: NonNegative = 1.0
    """What the length penalty takes from the reward of a completion of the greatest length."""
    processes: Natural = 2
    """The number of processes that run the reward functions which are not `async`. With 0 they run in the env worker,
    and hold it up."""
    concurrency: Count = 256
    """The most calls of reward functions that an env worker has under way."""
    retries: Natural = 3
    """How often a reward function is called again after it has failed, with waits that double from half a second. After
    that, the episode's group is left out."""
    timeout_s: Positive = 600.0
    """The seconds after which a call of a reward function has failed. With `reward.processes=0`, only one that is
    `async` has this limit."""
    model: str | None = None
    """A reward model, as a folder or a hub name: a sequence classifier, or with `reward.judge`, a language model. It
    runs where `placement.teacher` says."""
    judge: str | None = None
    """What `reward.model` is asked, with `{question}`, `{answer}` and perhaps `{reference}` in it. Its reply must be
    only a number, or label one as in `Score: 7`."""
    judge_tokens: Count = 512
    """The most tokens in the reply to `reward.judge`."""
    answer: str = "auto"
    """Where the grader finds the answer: `marked` by the last box or #### line, on the `last_line`, between `<answer>`
    `tags`, the `whole` completion, or in the first group of a regular expression. `auto` is `marked`, but first looks
    where verl does for the row's `data_source`."""
    grader_timeout_s: Positive = 5.0
    """The seconds that the grader's algebra may spend on one answer. An answer that takes longer counts as wrong."""
    grader_memory_mb: Annotated[int, within(256)] = 1024
    """The megabytes that the grader's algebra may use on one answer."""

    @property
    def listed(self) -> list[str]:
        """The parts of the reward that the settings name. `reward.model` is the last, unless it is given a place."""
        given = self.function if isinstance(self.function, list) else [] if self.function is None else [self.function]
        return [*map(str, given), *([MODEL] if self.model and MODEL not in given else [])]

    def validate(self) -> Iterator[str]:
        count = len(self.listed) or 1
        if self.weights is not None and (len(self.weights) != count or not math.isfinite(sum(self.weights))):
            yield f"reward.weights={self.weights} must be {count} finite numbers, one for each function."
        if self.model:
            yield from pretrained.validate_path("reward.model", self.model)
        elif self.judge or MODEL in self.listed:
            yield "reward.judge, and `model` in reward.function, need reward.model."
        if self.judge and "{answer}" not in self.judge:
            yield "reward.judge must hold {answer}, where the policy's reply goes."
        if self.answer not in NAMED_PLACES and not _has_group(self.answer):
            hint = suggest(self.answer, NAMED_PLACES)
            yield f"reward.answer={self.answer} is neither a choice, nor a regular expression with a (group). {hint}"
        for part in (part for part in self.listed if part not in (GRADER, MODEL)):
            yield from user_functions.validate("reward.function", part)


def _has_group(pattern: str) -> bool:
    try:
        return re.compile(pattern).groups > 0
    except re.error:
        return False
