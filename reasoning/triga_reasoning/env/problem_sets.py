"""The problems of one split, with their prompts: all tokenised at the start, or each when it is drawn."""

import logging
import random
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from triga import UserError
from triga_reasoning.data import Problem
from triga_reasoning.data.mapped import MappedProblems
from triga_reasoning.data.sequences import Coded

if TYPE_CHECKING:
    from triga_reasoning.env.prompts import Prompts, TokenizedPrompt

log = logging.getLogger("triga.problems")

_MOST_DATA_SOURCES = 100
_SAMPLED_ROWS = 2000
_MOST_REPLACEMENTS = 1000


class LoadedSet:
    """The problems of a split that is small enough to load.

    Every problem is in memory, but for those whose prompts are too long.
    """

    def __init__(self, key: str, problems: Sequence[Problem], prompts: "Prompts") -> None:
        self.checked = prompts.encode(key, problems) if problems else []
        """The problems that were checked at the start, which here are all of them."""
        self.names: Sequence[str] = [problem.name for problem, _ in self.checked]
        self.subsets = _subsets(Coded.of((problem.source, problem.data_source) for problem, _ in self.checked))
        self.longest = max((len(prompt.ids) for _, prompt in self.checked), default=0)
        self.left_out = len(problems) - len(self.checked)
        self.may_have_images = any(problem.images for problem, _ in self.checked)

    def __getitem__(self, task: int) -> tuple[Problem, "TokenizedPrompt"]:
        return self.checked[task]

    def originals(self) -> list[int]:
        """Return, for each problem, the first with the same prompt and answer in the same file and data source."""
        firsts: dict[tuple, int] = {}
        identities = (
            (prompt.ids.tobytes(), problem.images, repr(problem.ground_truth), problem.source, problem.data_source)
            for problem, prompt in self.checked
        )
        return [firsts.setdefault(identity, task) for task, identity in enumerate(identities)]


class MappedSet:
    """The problems of a split that is too large to load, which are read as they are drawn.

    Every row has been checked, and a sample is tokenised at the start.

    A row that a loaded set would have left out gives way to another when it is drawn. `examples` join the sample, and
    `held_out` has the `Problem.identity` of each question that must not be trained on.
    """

    def __init__(
        self, problems: MappedProblems, prompts: "Prompts", examples: Sequence[int], held_out: Collection[Any]
    ) -> None:
        self._problems, self._prompts, self._held_out = problems, prompts, held_out
        self.names, self.subsets = problems.names, _subsets(problems.origins)
        self.may_have_images = prompts.sees_images
        self.checked = self._check_sample(examples)
        self.longest = max(len(prompt.ids) for _, prompt in self.checked)
        self._cached = lru_cache(maxsize=1)(self._usable)  # The members of a group ask one after another.

    def __getitem__(self, task: int) -> tuple[Problem, "TokenizedPrompt"]:
        return self._cached(task)

    def _check_sample(self, examples: Sequence[int]) -> list[tuple[Problem, "TokenizedPrompt"]]:
        total = len(self._problems)
        rows = dict.fromkeys([0, *examples, *random.Random(0).sample(range(total), min(total, _SAMPLED_ROWS))])
        problems = list(filter(None, map(self._problems.read, rows)))
        if not problems:
            raise UserError(f"data.train: none of the {len(rows)} rows that were checked has a single answer.")
        self._prompts.refuse_if_templated(problems[0])
        paired = zip(problems, self._prompts.tokenize(problems), strict=True)
        fitting = [(problem, prompt) for problem, prompt in paired if self._prompts.fits(problem, prompt)]
        if not fitting:
            raise UserError(f"data.train: every prompt that was checked is longer than {self._prompts.limit_text}.")
        if len(fitting) < len(rows):
            log.warning(
                f"data.train: of {len(rows)} rows that were checked, {len(problems) - len(fitting)} are longer than "
                f"{self._prompts.limit_text}, and {len(rows) - len(problems)} have no single answer. "
                "Another row takes the place of each such row."
            )
        _warn_of_repeats([prompt.ids.tobytes() + b"".join(problem.images) for problem, prompt in fitting], total)
        return [(problem, prompt) for problem, prompt in fitting if problem.identity not in self._held_out] or fitting

    def _usable(self, task: int) -> tuple[Problem, "TokenizedPrompt"]:
        """Return this row, or else another from its subset. That depends on the row alone, so a run repeats."""
        peers, draws, row = None, random.Random(task), task
        for attempt in range(_MOST_REPLACEMENTS):
            if found := self._read(row):
                return found
            peers = np.flatnonzero(self.subsets.codes == self.subsets.codes[task]) if peers is None else peers
            # Every row of the subset may be too long, so later draws are from the whole set.
            row = int(draws.choice(peers)) if attempt < _MOST_REPLACEMENTS // 10 else draws.randrange(len(self.names))
        return draws.choice(self.checked)

    def _read(self, row: int) -> tuple[Problem, "TokenizedPrompt"] | None:
        if (problem := self._problems.read(row)) is None or problem.identity in self._held_out:
            return None
        (prompt,) = self._prompts.tokenize([problem])
        return (problem, prompt) if self._prompts.fits(problem, prompt) else None


def _warn_of_repeats(sample: Sequence[bytes], total: int) -> None:
    """Warn if most rows are repeats. Among d distinct prompts, a pair of rows is equal about once in d times."""
    counts = np.bincount(Coded.of(sample).codes)
    equal_pairs = int((counts * (counts - 1)).sum()) // 2
    pairs = len(sample) * (len(sample) - 1) // 2
    if equal_pairs >= 10 and (distinct := pairs / equal_pairs) <= total / 2:
        log.warning(f"data.train: by a sample, its {total} rows repeat about {distinct:.0f} distinct prompts.")


def _subsets(origins: Coded[tuple[str, str]]) -> Coded[tuple[str, ...]]:
    """Return `Spec.subsets` for one split: each problem's file and its `data_source`, where the split has several."""
    by_data_source = 1 < len({data_source for _, data_source in origins.values}) <= _MOST_DATA_SOURCES
    names = Coded.of(
        tuple(dict.fromkeys(filter(None, each if by_data_source else each[:1]))) for each in origins.values
    )
    return Coded(names.values, names.codes[origins.codes])
