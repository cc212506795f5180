"""Finding the one answer that a completion commits to."""

import re

from triga_reasoning.grader.equality import equal
from triga_reasoning.grader.notation import MAX_ANSWER, plain
from triga_reasoning.grader.quantities import measured, number

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]", re.DOTALL)
_HASH_LINE = re.compile(r"####(.*)")
_FILLER = re.compile(r"(?:[\W_]|\\[a-z]+|\b(?:or|and|maybe|perhaps|possibly|else|it|is|could|be|\w)\b)*+", re.I)
_HEDGE = re.compile(r"\b(?:or|alternatively|(?:could|might|may) (?:also )?be|also possible|possibly)\b", re.I)
_CORRECTION = re.compile(r"\b(?:wait|actually|rather|no|wrong|mistake|error|(?:in)?correct\w*|so|final\w*)\b", re.I)
_MAX_LINES = 1000
_CLAUSE = 60
"""Characters. Two answers further apart than this are not offered together."""
_AFTERTHOUGHT = re.compile(
    r"(?:[ $,(}]|\\[ ,;)\]]|\\text\{)*or(?:[ $}]|\\[ ,;(]|maybe|perhaps|possibly)+"
    r"(-?\d+(?:[./]\d+)?|\\[dt]?frac\{\d+\}\{\d+\})(?:\\\)|[$).\s])*$"
)


def final_answer(completion: str) -> str | None:
    """Return the last box or #### line outside <think>. None if it is unclosed, or only one of several candidates."""
    text = outside_thoughts(completion)
    if (boxes := _boxes(text)) is None:
        return None
    lines = [(match.start(), match.end(), match[1].strip()) for match in _HASH_LINE.finditer(text)]
    if boxes:  # then a line of words with text after it is a Markdown heading
        last = len(text.rstrip())
        lines = [line for line in lines[-_MAX_LINES:] if line[1] >= last or _is_quantity(line[2])]
    marks = max(boxes, lines, key=lambda found: found[-1][0] if found else -1)
    if not marks:
        return None
    start, end, answer = marks[-1]
    candidates = set(afterthought.groups() if (afterthought := _AFTERTHOUGHT.match(text, end)) else ())
    for before, after, other in reversed(marks[:-1]):
        if not _joins_candidates(text[after:start]):
            break
        candidates.add(other)
        start = before
    return answer if answer and all(equal(other, answer) for other in candidates - {"", answer}) else None


def outside_thoughts(completion: str) -> str:
    """Return the text outside <think>, or nothing if that is never closed."""
    *thoughts, rest = completion.split("</think>")
    return "" if "<think>" in rest else "".join(part[: max(0, part.find("<think>"))] for part in thoughts) + rest


def _joins_candidates(between: str) -> bool:
    """Return whether the text between two answers offers them both.

    Any other prose between two answers makes the later one a correction.
    """
    is_hedge = len(between) <= _CLAUSE and _HEDGE.search(between) and not _CORRECTION.search(between)
    return bool(is_hedge or _FILLER.fullmatch(between))


def _is_quantity(line: str) -> bool:
    is_heading = len(line) > MAX_ANSWER or not re.match(r"\W*\d", line)
    return not is_heading and number(measured(plain(line.replace(",", "")))[0]) is not None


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
