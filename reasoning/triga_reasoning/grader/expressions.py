"""Which text is an expression with one meaning. Nothing else reaches the parser, which guesses or skips the rest."""

import re

LETTER = r"(?:[a-zA-Z]|\\(?:alpha|beta|gamma|delta|theta|lambda|mu|rho|sigma|tau|phi|omega))(?:_\{\w+\})?"
_COMMAND = (
    r"\\(?:frac|sqrt|binom|cdot|times|div|pi|exp|ln|log_?|(?:arc)?(?:sin|cos|tan|cot|sec|csc)|sinh|cosh|tanh"
    r"|[lr]floor|[lr]ceil)(?![a-z])"
)
_EXPRESSION = re.compile(rf"(?:\^\\circ|{_COMMAND}|{LETTER}|[0-9. +\-*/^!|(){{}}\[\]])++")
_UNCLEAR = re.compile(
    r"""(?<![\\a-zA-Z]) (?: [a-zA-Z]{4} | [a-zA-Z]\d         # a word, or a label
                          | [fgh]\( | [A-Z]\(\w+\) | [a-z]{3}\ ?\( )  # an unknown function's value
    | \d\ [\d.] | \.(?!\d) | \.\d+\. | \d[eE][-+]\d+$        # digits that are no number
    | !\ ?! | \*\ ?\* | \^\{[^{}]*\}\ ?\^ | ^\+\ ?-          # doubled operators
    | ^[*/^!] | [-+*/^]$                                     # an operator that lacks an operand
    | (?:/|\\div)\ ?(?:[\d.]++|[a-zA-Z]|\\pi)\ ?(?:[a-zA-Z(]|\\(?!cdot|times|div|r))  # 1/2x
    | (?:[({\[]\ ?){20}                                      # nesting that would stall the parser""",
    re.VERBOSE,
)
VARIABLE = re.compile(rf"({LETTER})|\\[a-zA-Z]+")
"""Matches a variable's letter in its group. For a LaTeX command, the group is empty."""


def is_expression(text: str) -> bool:
    return bool(_EXPRESSION.fullmatch(text)) and not _UNCLEAR.search(text)


def variables(text: str) -> set[str]:
    return set(VARIABLE.findall(text)) - {"", "e", "i"}
