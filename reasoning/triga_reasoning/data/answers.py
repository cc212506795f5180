"""A row's gold answer and worked solution."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple

from triga_reasoning.data import choices
from triga_reasoning.data.cells import structure
from triga_reasoning.data.columns import (
    ANSWERS,
    SOLUTIONS,
    VAGUE_ANSWERS,
    VERL_ANSWER,
    BadRow,
    ReadOptions,
    Row,
    ambiguous,
    among,
    choice_columns,
)
from triga_reasoning.grader import Grader, final_answer
from triga_reasoning.grader.equality import equal

_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}(?!\S)")
_WIDE_NUMBER = re.compile(r"[-.\uff0d\uff0e\uff10-\uff19]+")
"""A number in full-width characters, as Chinese and Japanese keyboards type one."""
_BARE_BOX = re.compile(r"\\boxed +([^\s${}]+)(?=\$)")


class Undecided(Exception):
    """A solution whose box is empty, or one of several. MATH has some, so they are dropped and not refused."""


class Answer(NamedTuple):
    """A row's short answer, its ground truth as it stands, and any worked solution."""

    gold: str
    ground_truth: Any
    solution: str | None


class _Candidate(NamedTuple):
    column: str
    text: str
    short: str
    """What is marked as the answer in the text, or else all of it."""

    @property
    def worked(self) -> bool:
        return self.short != self.text

    @property
    def prose(self) -> bool:
        """Whether it is sentences in which no answer is marked."""
        return not self.worked and len(_WORD.findall(self.text)) > 3


def answer_text(value: Any) -> str | None:
    """Return a gold answer as text, whether a file holds it as text or as a number."""
    if isinstance(value, str):
        text = value.strip()
        return unicodedata.normalize("NFKC", text) if _WIDE_NUMBER.fullmatch(text) else text or None
    if type(value) not in (int, float, Decimal) or not (number := Decimal(str(value))).is_finite():
        return None
    digits = f"{number:f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def read(row: Row, options: ReadOptions, question: str, reply: str | None, listed: choices.Choices | None) -> Answer:
    """Find a row's answer. `reply` is the assistant's last message, which is a worked solution like any other.

    {"answer": "4", "solution": "2+2 is \\\\boxed{4}"}    gives the gold 4, with that solution
    {"answer": "2+2 is\\n#### 4"}                         gives the gold 4, and the answer is its solution
    {"answer": "B", "choices": ["3", "4"]}               gives the gold B if they are `listed`, and else 4
    """
    solutions = row.find(*SOLUTIONS)
    replies = {"the assistant's message": reply} if reply else {}
    tiers = _answer_columns(row, options, solutions, replies)
    # Where the question does not list the choices, the model cannot know their letters.
    hidden = None if listed else choices.unlisted(row, question, are_needed=False)
    candidates_by_tier = [_candidates(columns, hidden.texts if hidden else ()) for columns in tiers]
    if listed:
        candidates_by_tier = [[_as_letter(each, row, listed) for each in tier] for tier in candidates_by_tier]
    candidates = [candidate for tier in candidates_by_tier for candidate in tier]
    # The first tier that has a usable answer decides. Failing that, any candidate is better than none.
    best = next(filter(None, chain(map(_best, candidates_by_tier), candidates)), None)
    if options.graded and not (options.imitated and written_reply(row, options, reply)):
        if best is None:
            raise Undecided if options.drop_unanswered else row.lacks("answer", chain(row.find(VERL_ANSWER), *tiers))
        _check_gradable(best, is_solution=best.column in solutions | replies and best.column != options.answer_key)
        _check_payable(best.short, options)

    gold = best.short if best else ""
    if best and listed and gold not in listed.letters:
        raise BadRow(
            f"has the answer {gold!r:.60}, which is none of its {len(listed.texts)} choices, their letters, or their "
            "indices from 0. To ask the question without them, set data.list_choices=false."
        )
    worked = (candidate for candidate in candidates + _candidates(solutions | replies) if candidate.worked)
    solution = next((candidate.text for candidate in worked if _agree(candidate.short, gold)), None)
    ground_truth = row.get(VERL_ANSWER, "ground_truth")
    overruled = any(candidate.short != gold for candidate in _candidates({"ground_truth": ground_truth}))
    return Answer(gold, gold if ground_truth is None or overruled else ground_truth, solution)


def written_reply(row: Row, options: ReadOptions, reply: str | None) -> str | None:
    """Return the text that fine-tuning imitates: the assistant's last message, or else a column of solutions."""
    named = row.chosen("answer_key", options.answer_key) if options.answer_key else {}
    is_worked = any(candidate.worked or candidate.prose for candidate in _candidates(named))
    texts = (reply, *(named.values() if is_worked else ()), *row.find(*SOLUTIONS).values())
    return next((text for text in texts if isinstance(text, str) and text.strip()), None)


def _as_letter(candidate: _Candidate, row: Row, listed: choices.Choices) -> _Candidate:
    """Return a candidate whose answer is a choice's letter, if it names any choice."""
    letter = listed.letter(row.get(candidate.column), candidate.short)
    if letter is None or letter == candidate.short:
        return candidate
    return _Candidate(candidate.column, letter, letter)


def _answer_columns(
    row: Row, options: ReadOptions, solutions: dict[str, Any], replies: Mapping[str, Any]
) -> list[Mapping[str, Any]]:
    """Return the columns that may hold the answer, in tiers from the most trusted to the least."""
    if options.answer_key:
        return [row.chosen("answer_key", options.answer_key)]
    if _candidates(verl := row.find(VERL_ANSWER)):
        return [verl]
    if named := row.find(*ANSWERS):
        return [named, solutions, replies]
    vague = {name: value for name, value in row.find(*VAGUE_ANSWERS).items() if name not in choice_columns(row.columns)}
    return [vague | solutions, replies]


def _check_gradable(answer: _Candidate, *, is_solution: bool) -> None:
    if answer.worked:
        return
    if "\\boxed{" in answer.text:
        raise Undecided
    if is_solution and (answer.prose or len(answer.text.split()) > 8):
        raise BadRow("has only a solution, with no \\boxed{} or #### to mark its answer.")


def _check_payable(gold: str, options: ReadOptions) -> None:
    """Refuse an answer that the grader would mark wrong against itself."""
    if "doubtful_data" in options.allow or gold.isdecimal():
        return
    is_list_of_answers = gold != "[]" and isinstance(structure(gold), list)
    has_minus_last = re.fullmatch(r"[\d.,]+-", gold)
    if is_list_of_answers or has_minus_last or Grader.unusable([gold]):
        if options.drop_unanswered:
            raise Undecided
        raise BadRow(
            f"has the answer {gold!r:.60}, which the grader would never mark right. Mend it, or leave such rows out "
            "with data.drop_unanswered=true."
        )


def _candidates(columns: Mapping[str, Any], hidden_choices: Sequence[Any] = ()) -> list[_Candidate]:
    """Return the columns that hold one answer. A letter stands for that one of the `hidden_choices`."""
    lettered = {
        letter: choice
        for letter, choice in zip("ABCDEFGHIJ", hidden_choices, strict=False)
        if letter not in hidden_choices
    }
    found = []
    for column, value in columns.items():
        held = structure(value)
        text = answer_text(held[0] if isinstance(held, list) and len(held) == 1 else value)
        if text := text and answer_text(lettered.get(text, text)):
            text = _BARE_BOX.sub(r"\\boxed{\1}", text)  # TeX needs no braces in $\boxed 2$
            found.append(_Candidate(column, text, final_answer(text) or text))
    return found


def _best(group: list[_Candidate]) -> _Candidate | None:
    """Choose one tier's answer: a short one, or else one that is marked in a worked solution."""
    usable = [candidate for candidate in group if not candidate.prose]
    short = [candidate for candidate in usable if not candidate.worked]
    # A `label` beside a solution may only say whether that is right, so it wins by agreeing or not at all.
    rivals = usable if any(among(candidate.column, VAGUE_ANSWERS) for candidate in short) else short or usable
    if not all(_agree(rival.short, rivals[0].short) for rival in rivals):
        raise ambiguous("answer", [rival.column for rival in rivals])
    return next(iter(short or usable), None)


def _agree(one: str, other: str) -> bool:
    return one == other or equal(one, other)
