"""Proving two expressions equal, with math-verify's parser and simplifier. This can take any time and any memory."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import _Latex2Sympy
from math_verify.grader import sympy_symbolic_eq

from triga_reasoning.grader.expressions import VARIABLE
from triga_reasoning.grader.quantities import number

_MIXED_NUMBER = re.compile(r"(?<![\d.])\d+ ?\\frac\{\d+\}\{\d+\}")
_DEGREES = re.compile(r"([\d.]+) ?\^\\circ")


class _Parser(_Latex2Sympy):
    """math-verify's parser of LaTeX, without the readings that are unsafe or wrong."""

    def parse_number(self, text: str) -> sympy.Expr:
        """Read a number exactly. math-verify hands the text to eval, and rounds decimals."""
        return sympy.Rational(*Fraction(text).as_integer_ratio())

    def create_symbol(self, text: str, enforce_case: bool = False) -> sympy.Expr:
        name = bytes.fromhex(text).decode()
        return {"e": sympy.E, "i": sympy.I}.get(name) or sympy.Symbol(name)

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> sympy.Expr:
        """Read neighbouring terms as a product. math-verify reads 2(3) as a mixed number, 5."""
        return sympy.Mul(*map(self.convert_postfix, arr), evaluate=False)

    def convert_expr(self, expr: Any) -> sympy.Expr:
        """Evaluate an expression at once, so that a division by zero cannot cancel."""
        value = super().convert_expr(expr).doit()
        if value.has(sympy.zoo, sympy.nan, sympy.oo, -sympy.oo):
            raise ValueError("undefined")
        return value

    def convert_func(self, func: Any) -> sympy.Expr:
        """Take an odd root of a negative number as real. math-verify takes the complex one."""
        if func.FUNC_SQRT() and func.root:
            base, degree = self.convert_expr(func.base), self.convert_expr(func.root)
            return -sympy.root(-base, degree) if base.is_negative and degree.is_odd else sympy.root(base, degree)
        return super().convert_func(func)

    def convert_func_arg(self, arg: Any) -> sympy.Expr:
        """Refuse a function's argument whose end is unclear, as in ln 2/2. math-verify takes all of 2/2."""
        if not hasattr(arg, "expr") and (arg.mp_nofunc().getChildCount() > 1 or re.search(r"[^{]\(", arg.getText())):
            raise ValueError("ambiguous")
        return super().convert_func_arg(arg)


def proves(first: str, second: str, up_to_a_factor: bool) -> bool:
    ours, theirs = _parsed(first), _parsed(second)
    if ours is None or theirs is None:
        return False
    if up_to_a_factor:
        factor = sympy.simplify(ours / theirs)
        return bool(ours.free_symbols and factor.is_number and factor.is_finite and factor.is_zero is False)
    difference = ours - theirs
    if difference == 0:
        return True
    if _differs_from_zero(difference):
        return False
    if difference.is_number and difference.is_algebraic:
        return bool(sympy.minimal_polynomial(difference).is_Symbol)
    return sympy_symbolic_eq(sympy.expand(difference), 0) or sympy_symbolic_eq(difference.rewrite(sympy.exp), 0)


def _differs_from_zero(expression: sympy.Expr) -> bool:
    """Evaluate the expression at one point. Digits can refute an equality quickly, but never prove one."""
    symbols = sorted(expression.free_symbols, key=str)
    point = {symbol: sympy.Rational(13 + 6 * index, 17) for index, symbol in enumerate(symbols)}
    try:
        value = expression.subs(point).evalf(strict=True)
    except sympy.PrecisionExhausted:
        return False
    return bool(value.is_finite and abs(value) > 1e-12)


@lru_cache(1024)
def _parsed(text: str) -> sympy.Expr | None:
    text = _MIXED_NUMBER.sub(lambda match: f"({number(match[0])})" if number(match[0]) else "?", text)
    text = _DEGREES.sub(r"(\\frac{\1\\pi}{180})", text)
    if not re.search(r"/|\\div", text):  # the parser ends an argument at the next function, but not at a dot
        text = re.sub(r"(?:\*|\\cdot|\\times) ?(?=\\(?:ln|log|sin|cos|tan|cot|sec|csc))", " ", text)
    if "\\circ" in text:
        return None
    # In hexadecimal, no name means anything to the grammar, for which dx is a differential and ^T a transpose.
    text = VARIABLE.sub(lambda match: f"\\variable{{{match[1].encode().hex()}}}" if match[1] else match[0], text)
    try:
        return _Parser().parse(f"0+{text}")  # as a sum, or {1} would be a set
    except MemoryError:
        raise
    except Exception:  # its syntax errors have no class of their own
        return None
