"""Whether two answers are the same. Only a pair of expressions that no rule here decides is put to algebra."""

import re
from collections.abc import Callable, Sequence

from triga_reasoning.grader.expressions import is_expression, variables
from triga_reasoning.grader.notation import MAX_ANSWER, plain, squeezed
from triga_reasoning.grader.quantities import measured, number
from triga_reasoning.grader.structure import Answer, Group, alphabetical, is_constant, is_name, read

Algebra = Callable[[str, str, bool], bool]
"""Whether two expressions are proved equal or, given True, equal up to a constant factor."""


def equal(answer: str, gold: str, algebra: Algebra = lambda *_: False) -> bool:
    """Return whether two answers are the same. A pair that is equal without `algebra` is also equal with it."""
    if max(len(answer), len(gold)) > MAX_ANSWER:
        return answer == gold
    ours = plain(answer)
    theirs = ours if answer == gold else plain(gold)
    return bool(ours) and (ours == theirs or _same(read(ours), read(theirs), algebra))


def _same(ours: Answer, theirs: Answer, algebra: Algebra) -> bool:
    match ours, theirs:
        case str(), str():
            return _same_value(ours, theirs, algebra)
        case Group("=", first), Group("=", second):
            return _same_equation(first, second, algebra)
        case Group(kind, first), Group(other, second) if kind == other:
            return (_in_any_order if kind in ("set", "union") else _in_order)(first, second, algebra)
    return _states(ours, theirs, algebra) or _states(theirs, ours, algebra)


def _states(statement: Answer, value: Answer, algebra: Algebra) -> bool:
    """Whether it is the value with a label, which counts for nothing on one side only."""
    match statement:
        case Group("=" | "in", (first, *rest)):
            return all(_same(side, value, algebra) for side in (rest if is_name(first) else [first, *rest]))
        case Group("choice", letter_and_text):
            return any(_same(part, value, algebra) for part in letter_and_text)
        case Group("set", _) if isinstance(value, Group) and value.kind == "()":
            point = _coordinates(statement.items)
            return len(point) == len(statement.items) and _in_order(point, value.items, algebra)
        case Group("matrix", rows) if isinstance(value, Group) and value.kind == "()":
            column = [row.items[0] for row in rows if isinstance(row, Group) and len(row.items) == 1]
            return len(column) == len(rows) and _in_order(column, value.items, algebra)
    return False


def _coordinates(members: Sequence[Answer]) -> list[Answer]:
    """Return the value of each unknown that a list names, in alphabetical order. Roots x_1 and x_2 are one unknown."""
    named = {}
    for member in members:
        match member:
            case Group("=" | "in", (str(name), value)) if is_name(name):
                named[name.partition("_")[0]] = value
    return [named[name] for name in alphabetical(named)]


def _in_order(ours: Sequence[Answer], theirs: Sequence[Answer], algebra: Algebra) -> bool:
    return len(ours) == len(theirs) and all(_same(*pair, algebra) for pair in zip(ours, theirs, strict=True))


def _in_any_order(ours: Sequence[Answer], theirs: Sequence[Answer], algebra: Algebra) -> bool:
    if len(ours) != len(theirs):
        return False
    for named, bare in ((ours, theirs), (theirs, ours)):
        if len(point := _coordinates(named)) > 1 and not _coordinates(bare):  # only order says which value is whose
            return len(point) == len(named) and _in_order(point, bare, algebra)
    unmatched = list(theirs)
    for member in ours:
        partner = next((other for other in unmatched if _same(member, other, algebra)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True


def _same_equation(ours: Sequence[Answer], theirs: Sequence[Answer], algebra: Algebra) -> bool:
    if _in_order(ours, theirs, algebra) or _in_order(ours[::-1], theirs, algebra):
        return True
    if is_name(ours[0]) and ours[0] == theirs[0]:
        return all(_same(one, other, algebra) for one in ours[1:] for other in theirs[1:])
    zeros = []
    for equation in (ours, theirs):
        match equation:
            case (str(left), str(right)) if is_expression(left) and is_expression(right):
                if (is_name(left) and is_constant(right)) or (is_name(right) and is_constant(left)):
                    return False  # 2x = 10 restates the problem that x = 5 solves
                zeros.append(f"{left}-({right})")
    return len(zeros) == 2 and algebra(zeros[0], zeros[1], True)


def _same_value(ours: str, theirs: str, algebra: Algebra) -> bool:
    if _spelling(ours) == _spelling(theirs):
        return True
    (ours, our_unit), (theirs, their_unit) = measured(ours), measured(theirs)
    if our_unit and their_unit and our_unit != their_unit:
        return False
    first, second = number(ours), number(theirs)
    if first is not None and second is not None:
        return first == second
    if _spelling(ours) == _spelling(theirs):
        return True
    if _is_words(ours) and _is_words(theirs):  # as products, "no" would equal "on"
        return False
    ours, theirs = (text if value is None else str(value) for text, value in ((ours, first), (theirs, second)))
    comparable = is_expression(ours) and is_expression(theirs) and variables(ours) == variables(theirs)
    return comparable and algebra(ours, theirs, False)


def _spelling(text: str) -> str:
    return squeezed(text.lower() if _is_words(text) else re.sub(r"^\+ ?(?=\\infty)", "", text))


def _is_words(text: str) -> bool:
    return bool(re.fullmatch(r"[a-zA-Z][a-zA-Z ]+", text))
