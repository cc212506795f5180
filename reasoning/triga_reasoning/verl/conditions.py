"""The conditions of a bash script. Each is true, false, or None where only a running shell could tell."""

import operator
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from triga_reasoning.verl.unknown import is_known, without_unset

Truth = bool | None

_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def any_of(truths: Iterable[Truth]) -> Truth:
    found = set(truths)
    return True if True in found else None if None in found else False


def all_of(truths: Iterable[Truth]) -> Truth:
    return negated(any_of(map(negated, truths)))


def matches(text: str, pattern: str) -> Truth:
    text, pattern = without_unset(text), without_unset(pattern)
    return True if pattern == "*" else fnmatchcase(text, pattern) if is_known(text + pattern) else None


def test(words: Sequence[str], *, patterns: bool) -> Truth:
    """Judge the words between [ and ], or with `patterns` between [[ and ]].

    Nothing is assumed about files, since a script is seldom converted where it runs.
    """
    words = [without_unset(word) for word in words]
    if "(" in words or ")" in words:
        return None
    for joints, combine in ((("||", "-o"), any_of), (("&&", "-a"), all_of)):
        if at := next((at for at, word in enumerate(words) if word in joints), None):
            return combine(test(side, patterns=patterns) for side in (words[:at], words[at + 1 :]))
    if len(words) > 1 and words[0] == "!":
        return negated(test(words[1:], patterns=patterns))
    if not is_known("".join(words)):
        return None
    match words:
        case [] | ["-z", _]:
            return bool(words) and not words[1]
        case [text] | ["-n", text]:
            return bool(text)
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatchcase(left, right) if patterns else left == right) == (sign != "!=")
        case [left, sign, right] if sign in _COMPARISONS and re.fullmatch(r"-?\d+ -?\d+", f"{left} {right}"):
            return _COMPARISONS[sign](int(left), int(right))
    return None
