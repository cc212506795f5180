"""Bash's whole-number arithmetic, as far as Python's grammar has the same operators."""

import ast
import operator
from collections.abc import Callable
from typing import Any


def _divide(left: int, right: int) -> int:
    """Round towards zero, as C does."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.Pow: lambda base, exponent: base**exponent if 0 <= exponent < 64 else None,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def evaluate(expression: str, variable: Callable[[str], str]) -> int | None:
    """Return the value of what stands in $(( )), or None if that cannot be told."""

    def value(node: ast.AST) -> int:
        match node:
            case ast.Constant(int(number)):
                result = number
            case ast.Name(name):
                result = value(ast.parse(variable(name).strip(), mode="eval").body)
            case ast.UnaryOp(kind, operand) if not isinstance(operand, ast.BinOp):
                result = _OPERATORS[type(kind)](value(operand))
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
                result = _OPERATORS[type(kind)](value(left), value(right))
            case _:
                raise ValueError(node)
        if abs(result) >= 2**63:
            raise ValueError(result)
        return int(result)

    try:
        return value(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError):
        return None
