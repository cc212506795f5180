"""One spelling for each way to typeset an answer."""

import re

MAX_ANSWER = 1000
"""Characters. A longer answer is correct only if it is the gold answer to the letter."""

_SPELLINGS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{MULTIPLICATION SIGN}": "\\times ",
    "\N{UNION}": "\\cup ",
    **dict.fromkeys("£€¥", "$"),
    **{"·": "\\cdot ", "÷": "\\div ", "±": "\\pm ", "√": "\\sqrt ", "π": "\\pi ", "θ": "\\theta ", "∞": "\\infty "},
    **{"≤": "\\le ", "<=": "\\le ", "≥": "\\ge ", ">=": "\\ge ", "≠": "\\ne ", "∈": "\\in ", "∅": "\\emptyset "},
    **{"²": "^2", "³": "^3", "½": "\\frac12", "¼": "\\frac14", "¾": "\\frac34", "°": "^\\circ ", "\\%": "%"},
}
_TEXT = r"\\(?:boxed|fbox|mbox|text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|boldsymbol|operatorname) ?"
_WRAPPER = re.compile(_TEXT + r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_ARGUMENT = r"\{(?:[^{}]|\{[^{}]*\})*\}"


def _rules(*rules: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_SPACING = _rules(
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),  # only thousands are parted like this
    (r"\\\\", r" \\cr "),
    (r"\\[,;: ]|\\q?quad|~", " "),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-z])|\\!|(?<!\\)\$|\\[()\[\]]", ""),
    (r"\s+", " "),
    (rf"(?<=[\d}} ]){_TEXT}\{{ ?([mgsLNJWV]) ?\}}", r" \1."),  # upright, it is a unit and no variable
)
_SYNONYMS = _rules(
    (r"\s+", " "),
    (r"^ ?\*\*(.*)\*\*", r"\1"),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\([lgn]e)q(?:slant)?", r"\\\1"),
    (r"\\lt\b", "<"),
    (r"\\gt\b", ">"),
    (r"\\[lr]?vert", "|"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset"),
    (r"\\mathbb ?\{R\}|\b[aA]ll real numbers", r"(-\\infty,\\infty)"),
    (r"\^ ?\{ ?\\circ ?\}|\^ \\circ|\\degree", r"^\\circ"),
    (r"(?<=\d)(cm|km|kg|ft|mph)\b", r" \1"),
    (r"bmatrix", "pmatrix"),
    (r"[(\[] ?\\begin\{array\} ?\{[lcr ]*\}(.*?)\\end\{array\} ?[)\]]", r"\\begin{pmatrix}\1\\end{pmatrix}"),
    (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|ln|log)(?![a-zA-Z])", r"\\\1"),
    (r"(\\frac|\\binom|\\overline) ?(\w|\\pi)", r"\1{\2}"),
    (rf"(\\(?:frac|binom) ?{_ARGUMENT}) ?(\w|\\pi)", r"\1{\2}"),
    (r"\\sqrt ?(?:(\d+(?:\.\d+)?|[a-z]|\\pi)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"(\\sqrt\[\w+\]) ?(\d+|[a-z])", r"\1{\2}"),
    (r"([_^]) ?(\d+(?:\.\d+)?|[a-zA-Z])", r"\1{\2}"),
    (r"(?<=[{(\[]) | (?=[})\]])|(?<=\}) (?=\{)|(?<=\\frac) ", ""),
    (r"(?<! [mgsLNJWV])(?<!\.)\. ?$", ""),
)


def plain(text: str) -> str:
    """Rewrite an answer without fonts, spacing and delimiters, and with every argument in braces."""
    if text.isdecimal():
        return text
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    for pattern, replacement in _SPACING:
        text = pattern.sub(replacement, text)
    while (unwrapped := _WRAPPER.sub(r" \1 ", text)) != text:
        text = unwrapped
    for pattern, replacement in _SYNONYMS:
        text = pattern.sub(replacement, text)
    return text.strip()


def squeezed(text: str) -> str:
    """Remove all spaces, except those that part two digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
