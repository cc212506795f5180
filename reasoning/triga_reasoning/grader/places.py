"""Answers that lie elsewhere than in a box: on the last line, between tags, or where a pattern finds them."""

import re

from triga_reasoning.grader.extraction import final_answer, outside_thoughts

NAMED_PLACES = ("auto", "marked", "whole", "last_line", "tags")

_ANSWER_LINE = re.compile(r"answer[\s*]*:(.*)", re.IGNORECASE)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_ASKED_FOR_A_LINE = re.compile(r"math|math_dapo|math_dapo_reasoning|aime.*")
"""The values of `data_source` for which verl looks for `Answer:`. For those of Search-R1 it looks for tags."""


def as_marked(completion: str, place: str, data_source: str) -> str:
    """Return a text in which the grader finds the answer that the completion has at `place`, a `reward.answer`."""
    if place in ("marked", "whole"):
        return completion
    if place == "auto":
        pattern = _ANSWER_LINE if _ASKED_FOR_A_LINE.fullmatch(data_source) else None
        pattern = _TAGGED if data_source.startswith("searchR1_") else pattern
        answer = pattern and _last(pattern, outside_thoughts(completion))
        return _boxed(answer) if answer else completion
    text = outside_thoughts(completion)
    if place == "last_line":
        line = text.strip().rpartition("\n")[2]
        return _boxed(_last(_ANSWER_LINE, line) or line)
    return _boxed(_last(_TAGGED if place == "tags" else re.compile(place), text))


def demonstration(gold: str, place: str) -> str:
    """Return the shortest completion that gives the gold answer at `place`. For a pattern, that is not known."""
    boxed = f"\\boxed{{{gold}}}"
    forms = {"auto": boxed, "marked": boxed, "last_line": f"Answer: {gold}", "tags": f"<answer>{gold}</answer>"}
    return forms.get(place, gold)


def _last(pattern: re.Pattern[str], text: str) -> str:
    matches = list(pattern.finditer(text))
    return (matches[-1][1] or "") if matches else ""


def _boxed(answer: str) -> str:
    answer = re.sub(r"^\*\*|\*\*\.?$", "", answer.strip()).strip()  # Markdown's bold
    return answer if final_answer(answer) else f"\\boxed{{{answer}}}"
