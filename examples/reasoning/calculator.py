"""A tool to copy. Use it with 'tools=[examples/reasoning/calculator.py:calculate]' rollout.turns=4

The model learns of it from its type hints and its docstring. The model also chooses the arguments, so a tool must
never run them as code, and must bound its own work.
"""

import ast
import operator
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> str:
    """Works out an arithmetic expression exactly.

    Args:
        expression: Numbers with + - * / and brackets, such as (3 + 4.5) * 2.
    """
    if len(expression) > 500:
        raise ValueError("the expression is over 500 characters")
    return str(_value(ast.parse(expression.strip(), mode="eval").body))


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, symbol, right) if type(symbol) in OPERATORS:
            return OPERATORS[type(symbol)](_value(left), _value(right))
    raise ValueError("only numbers, + - * / and brackets are allowed")
