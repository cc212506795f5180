"""What columns are called, and finding them in a row."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from triga_envs.errors import refuse_unless_allowed

QUESTIONS = (
    *("question", "problem", "prompt", "messages", "query"),
    *("questions", "problems", "question_text", "problem_text", "problem_statement", "问题", "题目"),
)
VAGUE_QUESTIONS = ("input", "instruction", "task", "q")
"""Vague names count only in a row that has none of the others."""
VERL_ANSWER = "reward_model.ground_truth"
ANSWERS = (
    *("answer", "ground_truth", "final_answer", "gold", "target"),
    *("answers", "ans", "gt", "gt_answer", "gold_answer", "short_answer", "答案"),
    *("correct_answer", "expected_answer", "reference_answer", "answer_key"),
)
VAGUE_ANSWERS = ("label", "result", "expected", "reference", "a")
SOLUTIONS = ("solution", "solutions", "worked_solution", "response", "output", "completion")
CONTEXTS = ("context", "passage", "body", "story", "article", "paragraph", "table")
"""Text that a question is about, which goes before it."""
SYSTEM_PROMPTS = ("system", "system_prompt", "system_message")
CHOICES = ("choices", "options")
IMAGES = ("decoded_image", "images", "image", "image_path", "image_url")
STRUCTURED = ("prompt", "messages", "reward_model", "extra_info", "images", "tools", "chat_template_kwargs", *CHOICES)
"""The columns that may hold a list or a dictionary as text."""


class BadRow(Exception):
    """What is wrong with a row, in words that follow its file and line."""


@dataclass(frozen=True)
class ReadOptions:
    """The user's choices, as in `DataConfig`."""

    graded: bool
    question_key: str | None
    answer_key: str | None
    image_key: str | None
    decimal_comma: bool | None
    drop_unanswered: bool = False
    context_keys: tuple[str, ...] | None = None
    list_choices: bool = True
    prefill: bool = False
    imitated: bool = False
    """Whether the rows are for fine-tuning, so that one which has a reply needs no answer."""
    is_raw: bool = False
    """Whether the rows are for a user's environment, so that no column is a question or an answer."""
    allow: tuple[str, ...] = ()
    """`run.allow`."""

    def doubt(self, reason: str) -> None:
        """Refuse data that is probably not read as it was meant."""
        refuse_unless_allowed("doubtful_data", self.allow, reason)

    def is_question(self, column: str) -> bool:
        if self.is_raw:
            return False
        return among(column, [self.question_key] if self.question_key else QUESTIONS + VAGUE_QUESTIONS)

    def is_answer(self, column: str) -> bool:
        if self.is_raw:
            return False
        usual = (VERL_ANSWER, *ANSWERS, *VAGUE_ANSWERS, *SOLUTIONS)
        return among(column, [self.answer_key] if self.answer_key else usual)


class Row:
    """A row's values by column name, in any letter case and spacing. `a.b` is the key `b` inside the column `a`."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self.columns = columns
        self._named: dict[str, dict[str, Any]] = {}
        for name, value in columns.items():
            inner = value.items() if isinstance(value, dict) else ()
            for key, held in [(name, value), *((f"{name}.{key}", held) for key, held in inner)]:
                self._named.setdefault(fold(key), {})[key] = held

    def find(self, *names: str) -> dict[str, Any]:
        """Return the columns with these names, in that order, as the row spells them."""
        return {key: value for name in names for key, value in self._named.get(fold(name), {}).items()}

    def values(self) -> list[Any]:
        """Return every column's value, and those of the keys inside a column."""
        return [value for columns in self._named.values() for value in columns.values()]

    def get(self, *names: str) -> Any:
        return next((value for value in self.find(*names).values() if value is not None), None)

    def chosen(self, setting: str, name: str) -> dict[str, Any]:
        """Return the column that a setting names. Its exact spelling tells `Answer` from `answer`."""
        if not (found := self.find(name)):
            raise BadRow(f"has no column for data.{setting}={name}. Its columns are: {', '.join(self.columns)}.")
        return {name: found[name]} if name in found else found

    def lacks(self, what: str, empty: Iterable[str]) -> BadRow:
        if names := " or ".join(empty):
            return BadRow(f"has no {what} in the column {names}.")
        return BadRow(f"has no {what}. Its columns are: {', '.join(self.columns)}. Name one with data.{what}_key.")


def choice_columns(names: Iterable[str]) -> list[str]:
    """Return the columns that each hold one choice, such as `A` to `D` or `option_a` to `option_d`, in order."""
    by_fold = {fold(name): name for name in names}
    for prefix in ("option", "choice", ""):
        found = list(takewhile(bool, (by_fold.get(prefix + letter, "") for letter in ascii_lowercase)))
        if len(found) > (1 if prefix else 2):
            return found
    return []


def ambiguous(what: str, columns: Collection[str]) -> BadRow:
    settings = " or ".join(f"data.{what}_key={column}" for column in columns)
    return BadRow(f"has different {what}s under {' and '.join(columns)}. Choose with {settings}.")


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Reduce a column's name so that `Final Answer`, `finalAnswer` and `final_answer` are the same."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


def among(column: str, names: Iterable[str]) -> bool:
    return fold(column) in map(fold, names)
