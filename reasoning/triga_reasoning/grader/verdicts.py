"""Grading a completion: by the quick rules where they decide, and otherwise in the pool."""

import asyncio
from collections.abc import Sequence
from typing import Literal, NamedTuple

from triga_reasoning.grader.equality import equal
from triga_reasoning.grader.extraction import final_answer
from triga_reasoning.grader.pool import Pool

_LONG = 4096
"""The number of characters above which a completion is read off the event loop."""


class Verdict(NamedTuple):
    """Whether a completion is correct, with the answer that was found in it."""

    correct: bool
    answer: str | None
    """What was taken as the final answer, if anything."""
    fault: Literal["timeout", "error"] | None = None
    """Why algebra gave no result. Running out of memory is an error."""


class Grader:
    """The maths grader, which says whether a completion's answer equals the gold one.

    The limits are for one answer. No process starts until an answer needs algebra.
    """

    def __init__(self, timeout_s: float = 5, memory_mb: int = 1024, processes: int = 2) -> None:
        self._pool = Pool(timeout_s, memory_mb, processes)

    async def grade(self, completion: str, gold: str, *, whole: bool = False) -> Verdict:
        """Grade a completion against the gold answer.

        With `whole`, the completion is the answer, and needs no box. It is not compared algebraically, because a
        model could then score by repeating the question's sum.
        """
        if len(completion) > _LONG:
            verdict, is_open = await asyncio.to_thread(_quickly, completion, gold, whole)
        else:
            verdict, is_open = _quickly(completion, gold, whole)
        if whole or not (is_open and verdict.answer):
            return verdict
        try:
            return Verdict(await self._pool.equal(verdict.answer, gold), verdict.answer)
        except TimeoutError:
            return Verdict(False, verdict.answer, "timeout")
        except ChildProcessError:
            return Verdict(False, verdict.answer, "error")

    @staticmethod
    def unusable(golds: Sequence[str]) -> list[int]:
        """Return the indices of the gold answers that, if a model boxed them, would not count as correct."""
        failing = {gold for gold in set(golds) if not grade(f"\\boxed{{{gold}}}", gold).correct}
        return [index for index, gold in enumerate(golds) if gold in failing]

    async def close(self) -> None:
        """Finish the answers that workers hold, cancel those that wait, and end the workers."""
        await self._pool.close()


def grade(completion: str, gold: str, *, whole: bool = False) -> Verdict:
    """Grade by the quick rules alone, so an answer that only algebra could prove is incorrect."""
    return _quickly(completion, gold, whole)[0]


def _quickly(completion: str, gold: str, whole: bool) -> tuple[Verdict, bool]:
    """Grade by the quick rules. Return the verdict, and whether algebra could change it."""
    wanted_algebra = False

    def note(*_: object) -> bool:
        nonlocal wanted_algebra
        wanted_algebra = True
        return False

    answer = (completion.strip() or None) if whole else final_answer(completion)
    correct = answer is not None and equal(answer, gold.strip(), note)
    return Verdict(correct, answer), wanted_algebra and not correct
