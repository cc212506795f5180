"""A multiple-choice row: its choices as lines of the question, and its answer as one of their letters."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from triga_reasoning.data.columns import CHOICES, VERL_ANSWER, Row

_LETTERED = re.compile(r"(?<!\S)\(?B[.):]\s*\S")
_OWN_LETTER = re.compile(r"\(?([A-Z])[.):]\s*")


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]
    """What the row calls each one. They are its letters, unless it has labels of its own."""

    @property
    def letters(self) -> list[str]:
        return list(ascii_uppercase[: len(self.texts)])

    def listed(self) -> str:
        lines = (f"{letter}. {text}" for letter, text in zip(self.letters, self.texts, strict=True))
        return "\n".join([*lines, "", "Answer with the letter of the right choice."])

    def letter(self, answer: Any, text: str) -> str | None:
        """Return the letter of an answer, which reads `text`. It may be a label, a choice, or an index from 0.

        With the choices ["4", "6", "1"], the answers "B", "6" and the JSON number 1 all give B, and "1" gives C.
        """
        is_index = text.isdecimal() and int(text) < len(self.texts)
        if text in self.labels:
            return ascii_uppercase[self.labels.index(text)]
        if text in self.texts and not (type(answer) is int and is_index):
            return ascii_uppercase[self.texts.index(text)]
        if is_index:
            return ascii_uppercase[int(text)]
        return None


def unlisted(row: Row, question: str) -> Choices | None:
    """Return a row's choices, unless it has none, or its question already lists them by letter."""
    given = row.get(*CHOICES)
    labels: Any = ascii_uppercase
    if isinstance(given, dict):  # as in ARC, or with each choice under its letter
        labels, given = (given.get("label"), given["text"]) if "text" in given else (list(given), list(given.values()))
    if not isinstance(given, list) or not 1 < len(given) <= 26 or row.get(VERL_ANSWER) or _LETTERED.search(question):
        return None
    texts = [str(choice).strip() for choice in given if choice is not None]
    own = [_OWN_LETTER.match(text) for text in texts]
    if all(match and match[1] == letter for match, letter in zip(own, ascii_uppercase, strict=False)):
        texts = [_OWN_LETTER.sub("", text, 1) for text in texts]
    return Choices(texts, [str(label) for label in labels or ascii_uppercase][: len(texts)])
