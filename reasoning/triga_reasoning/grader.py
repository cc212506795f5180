"""An exact grader. Numbers are compared as fractions, and anything else as text once its typesetting is removed.

It does no algebra, so it misses an equal expression in another form. It never evaluates model text.
"""

import re
from fractions import Fraction
from typing import NamedTuple

_MAX_ANSWER = 500
"""Characters. A longer answer is correct only if it is the gold answer to the letter."""

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]", re.DOTALL)
_HASH_LINE = re.compile(r"####(.*)")
_ALTERNATIVE = re.compile(
    r"(?:[\W_]|\\[a-z]+|\b(?:or|and|maybe|perhaps|possibly|else|it|is|could|be)\b)*+", re.IGNORECASE
)
_WRAPPER = re.compile(r"\\(?:boxed|fbox|text|textbf|textit|textrm|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
_TYPESETTING = re.compile(r"\\(?:left|right|displaystyle)(?![a-z])|\\!|\\?\$|^\\[(\[]|\\[)\]]$|^\*\*|\*\*$")
_SPACE = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad|~|\s+")
_SPELLINGS = {
    "\\dfrac": "\\frac",
    "\\tfrac": "\\frac",
    "{,}": ",",
    "\N{MINUS SIGN}": "-",
    "\N{GREEK SMALL LETTER PI}": "\\pi",
    "\N{MULTIPLICATION SIGN}": "\\times",
    "\N{DEGREE SIGN}": "^\\circ",
    "^{\\circ}": "^\\circ",
    "\\%": "%",
    "bmatrix": "pmatrix",
}
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"""(?:[a-z]\ ?=\ ?)? (?P<sign>[-+]?)\ ?
    (?: (?:(?P<whole>\d+)\ ?)? \\frac\{{(?P<top>-?\d+)\}}\{{(?P<bottom>\d+)\}}
      | (?:(?P<whole2>\d+)\ )? (?P<top2>\d+)\ ?/\ ?(?P<bottom2>\d+)
      | (?P<decimal>{_DECIMAL})
        (?:e(?P<power>[-+]?\d{{1,3}}) | \ ?\\(?:times|cdot)\ ?10\^(?P<power2>\d|\{{-?\d{{1,3}}\}}))?
    )
    (?:\ ?(?P<symbol>%|\^\\circ) | \ (?P<words>[a-zA-Z]{{2,}}(?:[\ /][a-zA-Z]+){{0,2}}(?:\^\{{?[23]\}}?)?))?""",
    re.VERBOSE | re.ASCII,
)
_NOT_UNITS = re.compile(
    r"\b(?:hundred|thousand|[a-z]+illion|dozen|tenth|hundredth|thousandth|half|halve|third|fourth|quarter|fifth|sixth"
    r"|seventh|eighth|ninth|squared|cubed|factorial|pi|or|and|not|plus|minus|times|more|less|fewer|to|over|below|maybe"
    r"|one|two|three|four|five|six|seven|eight|nine|ten|xy|ab|wrong|incorrect)s?\b",
    re.IGNORECASE,
)


class Verdict(NamedTuple):
    correct: bool
    answer: str | None
    """What was taken as the final answer, if anything."""


def grade(completion: str, gold: str, *, whole: bool = False) -> Verdict:
    """With `whole`, the completion is the answer, and needs no box."""
    answer = completion.strip() if whole else final_answer(completion)
    return Verdict(bool(answer) and equal(answer or "", gold), answer or None)


def final_answer(completion: str) -> str | None:
    """The last box or #### line outside <think>. None if it is unclosed, or only one of several candidates."""
    text = completion.rpartition("</think>")[2]
    if "<think>" in text:
        return None
    boxes = _boxes(text)
    if boxes is None:
        return None
    lines = [(match.start(), match.end(), match[1].strip()) for match in _HASH_LINE.finditer(text)]
    if boxes:  # then a line of words with text after it is a Markdown heading
        last = len(text.rstrip())
        lines = [line for line in lines if line[1] >= last or _quantity(_plain(line[2][:_MAX_ANSWER]))]
    marks = max(boxes, lines, key=lambda found: found[-1][0] if found else -1)
    if not marks:
        return None
    start, _, answer = marks[-1]
    for before, after, other in reversed(marks[:-1]):
        if not _ALTERNATIVE.fullmatch(_WRAPPER.sub(r" \1 ", text[after:start])):
            break  # prose between two answers makes the later one a correction
        if other and other != answer and not equal(other, answer):
            return None
        start = before
    return answer or None


def _boxes(text: str) -> list[tuple[int, int, str]] | None:
    """Start, end and contents of each outermost box, in one pass. None if the last is never closed."""
    found, depth, opening = [], 0, (0, 0)
    for token in _BOX_OR_BRACE.finditer(text):
        is_box = len(token[0]) > 2
        if is_box and depth == 0:
            opening = token.span()
        if is_box or (token[0] == "{" and depth):
            depth += 1
        elif token[0] == "}" and depth:
            depth -= 1
            if depth == 0:
                found.append((opening[0], token.end(), text[opening[1] : token.start()].strip()))
    return None if depth else found


def equal(answer: str, gold: str) -> bool:
    """A unit or a percent sign on one side only is ignored."""
    if max(len(answer), len(gold)) > _MAX_ANSWER:
        return answer == gold
    answer, gold = _plain(answer), _plain(gold)
    ours, theirs = _quantity(answer), _quantity(gold)
    if ours and theirs:
        return ours[0] == theirs[0] and (ours[1] == theirs[1] or not ours[1] or not theirs[1])
    return bool(answer) and _squeezed(answer) == _squeezed(gold)


def _plain(text: str) -> str:
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    while (unwrapped := _WRAPPER.sub(r" \1", text)) != text:
        text = unwrapped
    text = re.sub(r"\\frac ?(\d)", r"\\frac{\1}", text)
    text = re.sub(r"(\\frac ?\{[^{}]*\}) ?(\d)", r"\1{\2}", text)
    text = re.sub(r"\\sqrt ?(\d)", r"\\sqrt{\1}", text)
    text = " ".join(_SPACE.sub(" ", _TYPESETTING.sub("", text.strip().removesuffix("."))).split())
    return re.sub(r"^\(([A-E])\)$", r"\1", text.removesuffix(".").strip())


def _squeezed(text: str) -> str:
    """Without spaces, except those that part two digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _quantity(text: str) -> tuple[Fraction, str] | None:
    """A number and its unit."""
    match = _NUMBER.fullmatch(text)
    if not match or _NOT_UNITS.search(match["words"] or ""):
        return None
    if match["decimal"]:
        power = int((match["power"] or match["power2"] or "0").strip("{}"))
        value = Fraction(match["decimal"].replace(",", "")) * Fraction(10) ** power
    else:
        top, bottom = int(match["top"] or match["top2"]), int(match["bottom"] or match["bottom2"])
        whole = match["whole"] or match["whole2"]
        if bottom == 0 or (whole and not 0 < top < bottom):
            return None
        value = int(whole or 0) + Fraction(top, bottom)
    return -value if match["sign"] == "-" else value, match["symbol"] or (match["words"] or "").lower()
