"""Reading an answer as lists, tuples, intervals, matrices and equations, down to single expressions."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from triga_reasoning.grader.expressions import LETTER, variables

_MAX_DEPTH = 12
_NAME = re.compile(rf"{LETTER}(?:(?:\^\{{-1\}})?\(\w\))?|(?:m? ?\\angle ?)?[A-Z]{{1,3}}")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_NESTING = r"(?P<opens>\\begin\b|[({\[])|(?P<closes>\\end\b|[)}\]])"
_COMPARISON = r"[<>]|\\[lg]e(?![a-z])"


class Group(NamedTuple):
    """An answer that holds several others, such as a tuple, a set or an interval."""

    kind: str
    """set, union, matrix, row, choice, =, in, a pair of brackets, or the signs of a chain of inequalities."""
    items: tuple["Answer", ...]


Answer = Group | str


def read(text: str, depth: int = 0) -> Answer:
    """Parse an answer, as `plain` gives it, into tuples, sets and equations.

    One with no structure comes back as it is.
    """

    def group(kind: str, parts: Iterable[str]) -> Group:
        return Group(kind, tuple(read(part, depth + 1) for part in parts))

    text = text.strip()
    if depth > _MAX_DEPTH:
        return text
    joined = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)
    if not re.search(r"[,(\[]|\\\{", joined):  # between brackets, or beside other commas, a comma parts two items
        text = joined
    if len(members := _members(text)) > 1:
        listed = group("set", members)
        return _union(listed.items) or listed if re.search(r"\bor\b", text) else listed
    if len(sides := _split(text, "=")) > 1:
        return group("=", sides)
    if len(sides := _split(text, r"\\in(?![a-z])")) == 2:
        return group("in", sides)
    if len(sides := _split(text, _COMPARISON)) > 1:
        return _inequality(group("", sides).items, re.findall(_COMPARISON, text)) or text
    if len(parts := _split(text, r"\\cup")) > 1:
        return group("union", parts)
    if matrix := re.fullmatch(r"\\begin\{pmatrix\}((?:(?!\\begin).)*?)(?:\\cr ?)?\\end\{pmatrix\}", text):
        return Group("matrix", tuple(group("row", row.split("&")) for row in matrix[1].split("\\cr")))
    if choice := re.fullmatch(r"\(?([A-E])\)|(?:\(([A-E])\)|([A-E])[.:)]) (?!.*\b[A-E]\b)([^+].*)", text):
        return choice[1] or group("choice", [choice[2] or choice[3], choice[4]])
    if (braces := re.fullmatch(r"\\\{(.*)\\\}", text)) and _split(braces[1], ","):
        return group("set", _members(braces[1]))
    if re.fullmatch(r"[(\[].*[)\]]", text) and len(parts := _split(text[1:-1], ",")) > 1:
        return group(text[0] + text[-1], parts)
    return text


def is_name(answer: Answer) -> bool:
    """Whether it could stand left of a value: x, f(x), AB or (x, y)."""
    if isinstance(answer, Group):
        names = [item for item in answer.items if isinstance(item, str) and is_name(item)]
        return answer.kind == "()" and list(answer.items) == alphabetical(names)
    return bool(_NAME.fullmatch(answer))


def alphabetical(names: Iterable[str]) -> list[str]:
    """Return the order of coordinates: Latin letters, then Greek."""
    return sorted(names, key=lambda name: (len(name), name))


def is_constant(answer: Answer) -> bool:
    return all(map(is_constant, answer.items)) if isinstance(answer, Group) else not variables(answer)


def _split(text: str, separator: str) -> list[str]:
    """Split at each separator outside brackets. The result is empty if the brackets do not pair up."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(f"{_NESTING}|{separator}", text):
        depth += bool(token["opens"]) - bool(token["closes"])
        if depth < 0:
            return []
        if depth == 0 and not token.lastgroup:
            parts.append(text[start : token.start()])
            start = token.end()
    return [] if depth else [*parts, text[start:]]


def _members(text: str) -> list[str]:
    """Return a list's members. One ± stands for two. Several could stand for two or for more, and are left alone."""
    members = []
    for part in _split(text, r"(?:, ?)?\b(?:or|and)\b|[,;]"):
        is_pair = len(re.findall(r"\\(?:pm|mp)(?![a-z])", part)) == 1 and "\\{" not in part
        members += [re.sub(r"\\(?:pm|mp)(?![a-z])", sign, part) for sign in "+-"] if is_pair else [part]
    return members


def _inequality(sides: tuple[Answer, ...], signs: list[str]) -> Group | None:
    """Put an inequality in ascending order, or turn it into an interval if it bounds one variable by constants."""
    if set(signs) <= {">", "\\ge"}:
        sides, signs = sides[::-1], [{">": "<", "\\ge": "\\le"}[sign] for sign in reversed(signs)]
    if not set(signs) <= {"<", "\\le"} or len(signs) != len(sides) - 1:
        return None
    if len(sides) == 2 and is_constant(sides[1]):
        sides, signs = ("-\\infty", *sides), ["<", *signs]
    elif len(sides) == 2 and is_constant(sides[0]):
        sides, signs = (*sides, "\\infty"), [*signs, "<"]
    bounds = Group(("(" if signs[0] == "<" else "[") + (")" if signs[-1] == "<" else "]"), sides[::2])
    if len(sides) == 3 and is_name(sides[1]) and is_constant(bounds):
        return Group("in", (sides[1], bounds))
    return Group(" ".join(signs), sides)


def _union(alternatives: tuple[Answer, ...]) -> Group | None:
    """Join alternatives into a union, if each of them puts the same variable in an interval."""
    ranges = [each.items for each in alternatives if isinstance(each, Group) and each.kind == "in"]
    if len(ranges) < len(alternatives) or len({name for name, _ in ranges}) > 1:
        return None
    return Group("in", (ranges[0][0], Group("union", tuple(interval for _, interval in ranges))))
