"""A multiple-choice row: its choices as lines of the question, and its answer as one of their letters."""

import re
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from triga_reasoning.data.columns import ANSWERS, CHOICES, VERL_ANSWER, BadRow, Row, choice_columns

_LETTERED_LINES = re.compile(r"^\s*\(?A[.):].*^\s*\(?B[.):]", re.MULTILINE | re.DOTALL)
_FIRST_MARK = re.compile(r"(?P<opens>[(\[]?)(?P<letter>[Aa])(?P<closes> ?[.):\]])")
_OWN_LETTER = re.compile(r"\(?([A-Z])[.):]\s*")


class Choices(NamedTuple):
    """The choices of a multiple-choice row, with their labels."""

    texts: list[str]
    labels: list[str]
    """What the row calls each one. They are its letters, unless it has labels of its own."""

    @property
    def letters(self) -> list[str]:
        return list(ascii_uppercase[: len(self.texts)])

    def are_in(self, question: str) -> bool:
        """Return whether a question has the first two, each after its letter. "From town A to town B." has not."""
        squeezed = "".join(question.split())
        first_two = zip("AB", ("".join(text.split()) for text in self.texts), strict=False)
        return all(re.search(rf"{letter}[.):]\$?{re.escape(text)}", squeezed) for letter, text in first_two)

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


def _split_at_letters(text: str, first: re.Match[str]) -> list[str]:
    """Split at the marks that are written like the `first`. Unless they run A, B, C, there are no parts."""
    letters = ascii_uppercase if first["letter"] == "A" else ascii_lowercase
    mark = f"{re.escape(first['opens'])}([{letters}]){re.escape(first['closes'])}"
    for place in (r"(?m)^\s*", r"(?<![^\s,;|])"):
        _, *pieces = re.split(place + mark, text)
        marks, parts = "".join(pieces[::2]), [part.strip().rstrip(",;|").strip() for part in pieces[1::2]]
        if len(marks) > 1:
            return parts if letters.startswith(marks) and all(parts) else []
    return []


def _split(text: str) -> list[str]:
    """Return the choices that one text holds, as `A) 1 B) 2`, `a ) 1 , b ) 2` and `1 | 2` do."""
    separators = ["\n"] if "\n" in text else [separator for separator in "|;" if separator in text]
    if first := _FIRST_MARK.match(text):
        if parts := _split_at_letters(text, first):
            return parts
    elif re.fullmatch(r"\[[-\d.,\s]+]", text):
        return text[1:-1].split(",")
    elif len(separators) == 1:
        return [part for part in text.split(separators[0]) if part.strip()]
    raise BadRow(
        f"has the choices {text!r:.60}, which cannot be told apart. Give them as a list, or as `A) 1 B) 2`. To ask the "
        "question without them, set data.list_choices=false."
    )


def _from_columns(row: Row) -> list[Any]:
    """Return the choices that have a column each. Columns `a`, `b` and `c` are variables, unless the answer is one."""
    names = choice_columns(row.columns)
    if names[:1] == ["a"] and str(row.get(*ANSWERS, "label")).strip("(). ").lower() not in names:
        return []
    values = [row.columns[name] for name in names]
    while values and values[-1] in (None, ""):
        values.pop()
    return values


def unlisted(row: Row, question: str, *, are_needed: bool) -> Choices | None:
    """Return a row's choices, unless it has none, or its question already lists them by letter."""
    if row.get(VERL_ANSWER) or _LETTERED_LINES.search(question):
        return None
    given = row.get(*CHOICES)
    if are_needed and isinstance(given, str) and given.strip():
        given = _split(given.strip())
    elif are_needed and not given:
        given = _from_columns(row)
    labels: Any = ascii_uppercase
    if isinstance(given, dict):  # as in ARC, or with each choice under its letter
        labels, given = (given.get("label"), given["text"]) if "text" in given else (list(given), list(given.values()))
    if not isinstance(given, list) or not 1 < len(given) <= 26:
        return None
    texts = [str(choice).strip() for choice in given if choice is not None]
    if are_needed and any(choice in (None, "") for choice in given[: len(texts)]):
        raise BadRow("has an empty choice before its last, so its letters are in doubt. Fill it in, or close the gap.")
    own = [_OWN_LETTER.match(text) for text in texts]
    if all(match and match[1] == letter for match, letter in zip(own, ascii_uppercase, strict=False)):
        texts = [_OWN_LETTER.sub("", text, 1) for text in texts]
    found = Choices(texts, [str(label) for label in labels or ascii_uppercase][: len(texts)])
    return None if found.are_in(question) else found
