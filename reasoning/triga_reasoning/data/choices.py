"""A multiple-choice row: its choices as lines of the question, and its answer as one of their letters."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from triga_reasoning.data.columns import CHOICES, VERL_ANSWER, BadRow, Row, choice_columns

_LETTERED = re.compile(r"(?<!\S)\(?B[.):]\s*\S")
_OWN_LETTER = re.compile(r"\(?([A-Z])[.):]\s*")
_SEPARATORS = ("\n", "|", ";")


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
        if text not in (*self.labels, *self.texts) and (bare := text.strip("(). ").upper()) in self.labels:
            text = bare
        if text in self.labels:
            return ascii_uppercase[self.labels.index(text)]
        if text in self.texts and not (type(answer) is int and is_index):
            return ascii_uppercase[self.texts.index(text)]
        if is_index:
            return ascii_uppercase[int(text)]
        return None


def _split(text: str) -> list[str]:
    """Return the choices that one text holds, as `A) 1 B) 2`, `a ) 1 , b ) 2` and `1 | 2` do."""
    for letters in (ascii_uppercase, ascii_uppercase.lower()):
        parts, rest = [], text
        for letter in letters:
            if not (mark := re.search(rf"(?<![^\s,;|])[(\[]?{letter} ?[.):\]]", rest)):
                break
            parts.append(rest[: mark.start()])
            rest = rest[mark.end() :]
        if len(parts) > 1 and not parts[0].strip():
            return [part.strip().rstrip(",;|").strip() for part in (*parts[1:], rest)]
    if re.fullmatch(r"\[[-\d.,\s]+]", text):
        return text[1:-1].split(",")
    if separator := next((separator for separator in _SEPARATORS if separator in text), None):
        return [part for part in text.split(separator) if part.strip()]
    raise BadRow(
        f"has the choices {text!r:.60}, which cannot be told apart. Give them as a list, or as `A) 1 B) 2`. To ask the "
        "question without them, set data.list_choices=false."
    )


def unlisted(row: Row, question: str, *, are_needed: bool) -> Choices | None:
    """Return a row's choices, unless it has none, or its question already lists them by letter."""
    if row.get(VERL_ANSWER) or _LETTERED.search(question):
        return None
    given = row.get(*CHOICES)
    if are_needed and isinstance(given, str) and given.strip():
        given = _split(given.strip())
    elif are_needed and not given:
        given = [row.columns[name] for name in choice_columns(row.columns) if row.columns[name] not in (None, "")]
    labels: Any = ascii_uppercase
    if isinstance(given, dict):  # as in ARC, or with each choice under its letter
        labels, given = (given.get("label"), given["text"]) if "text" in given else (list(given), list(given.values()))
    if not isinstance(given, list) or not 1 < len(given) <= 26:
        return None
    texts = [str(choice).strip() for choice in given if choice is not None]
    own = [_OWN_LETTER.match(text) for text in texts]
    if all(match and match[1] == letter for match, letter in zip(own, ascii_uppercase, strict=False)):
        texts = [_OWN_LETTER.sub("", text, 1) for text in texts]
    return Choices(texts, [str(label) for label in labels or ascii_uppercase][: len(texts)])
