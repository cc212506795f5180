"""What a value means, where its format could not hold it as it is."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_SHORT = 40
_ESCAPED = {"\b": "b", "\f": "f", "\t": "t", "\r": "r", "\n": "n"}
_SURELY_LATEX = (
    r"\f(?=rac|orall|box)|[\b](?=[a-z])"
    r"|\t(?=(imes|heta|riangle|ilde|anh)(?![a-z])|ext(bf|it|rm)?\{|frac[{\d])"
    r"|\r(?=(ight(arrow)?|ho|angle|floor|ceil)(?![a-z]))"
)
_LATEX_IN_MATHS = r"\f(?=[a-z])|\t(?=(an|au|o|op|ext)(?![a-z]))|\n(?=(e|u|ot|eg|eq|abla|otin|mid)(?![a-z).:]))"
_SWALLOWED = re.compile(f"(?P<sure>{_SURELY_LATEX})|{_LATEX_IN_MATHS}")
_CLOSES_FORMULA = re.compile(r"[^$\n]*\$(?!\.?\d)")
"""A dollar before a number is a price."""


def with_backslashes(value: Any) -> Any:
    """Restore the LaTeX that JSON has read as a control character, as it does `\\frac12` with one backslash.

    What could also be a tab or a line's end before a word is restored only in a formula: between dollars, or near
    the start of a short text.
    """
    if isinstance(value, dict):
        return {key: with_backslashes(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(with_backslashes, value))

    def restored(found: re.Match[str]) -> str:
        before, after = value[: found.start()], value[found.end() :]
        is_between_dollars = before.rpartition("\n")[2].count("$") % 2 and _CLOSES_FORMULA.match(after)
        is_maths = is_between_dollars or (len(value) < _SHORT and re.fullmatch(r"[^\sa-zA-Z]*[a-z]?", before))
        return f"\\{_ESCAPED[found[0]]}" if found["sure"] or is_maths else found[0]

    return _SWALLOWED.sub(restored, value) if isinstance(value, str) else value


def may_lack_backslashes(json_text: str) -> bool:
    """Return quickly whether `with_backslashes` could change what this JSON holds."""
    return re.search(r"\\(?<!\\\\)([bftr][a-z]|n(e|u|ot|abla|mid))", json_text) is not None


def structure(value: Any) -> Any:
    """Return the list or the dictionary that a text holds, as JSON or as pandas prints it, or else the value itself.

    Only one with a quoted text in it counts, so `[1, 2]` stays an interval.
    """
    if not (isinstance(value, str) and re.match(r"\s*([\[{]\s*)+[\"']|\[]$", value)):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return with_backslashes(parse(value.strip()))
    return value


def without_padding(value: Any, is_tool: bool = False) -> Any:
    """Undo what Arrow does to tools and their calls: each gets the keys of all the others, and one type of number."""
    if isinstance(value, list):
        return [without_padding(inner, is_tool) for inner in value]
    if isinstance(value, dict):
        kept = ((key, inner) for key, inner in value.items() if inner is not None or not is_tool)
        return {key: without_padding(inner, is_tool or key in ("tools", "tool_calls")) for key, inner in kept}
    return int(value) if is_tool and isinstance(value, float) and value.is_integer() else value
