"""The words of a shell script, with its variables filled in. Nothing is run, and branches are not followed."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from triga_envs import UserError

_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
_WORD = re.compile(rf"""#[^\n]*|(?:\$\(\(.*?\)\)|\$\([^)]*\)|\$\{{[^\n]*?\}}|{_QUOTED}|[^\s'"();])+""")
_PART = re.compile(rf"""{_QUOTED}|(?:\$\{{[^\n]*?\}}|[^'"])+""")
_VARIABLE = re.compile(r"\$(?:\{(?P<braced>\w+)(?::?[-=](?P<fallback>(?:[^{}]|\{[^{}]*\})*))?\}|(?P<bare>[^\W\d]\w*))")


def words(script: Path) -> list[str]:
    """Split a shell script into words, with its variables filled in. A variable that is not set stays, as `${NAME}`."""
    try:
        text = script.read_text("utf-8-sig").replace("\\\n", " ")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{script} cannot be read: {error}") from None
    variables, found = dict(os.environ), []
    for raw in (raw for raw in _WORD.findall(text) if not raw.startswith("#")):
        word = re.sub(r"\$\(\(([\w\s*+]+)\)\)", lambda at: _total(at, variables), _expand(raw, variables))
        if assignment := re.fullmatch(r"([^\W\d]\w*)=(.*)", word, re.DOTALL):
            variables[assignment[1]] = assignment[2]
        found.append(word)
    return found


def _expand(raw: str, variables: Mapping[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        name = match["braced"] or match["bare"]
        if match["fallback"] is not None and not variables.get(name):
            return _expand(match["fallback"], variables)
        return variables.get(name, f"${{{name}}}")

    def unquote(part: str) -> str:
        if part[0] == "'":
            return part[1:-1]
        return _VARIABLE.sub(fill, part[1:-1].replace('\\"', '"') if part[0] == '"' else part)

    return "".join(map(unquote, _PART.findall(raw)))


def _total(match: re.Match[str], variables: Mapping[str, str]) -> str:
    """Work out a sum of products of whole numbers, as in $((1024 * 8)). Anything else stays as it is."""
    terms = [[variables.get(f.strip(), f.strip()) for f in term.split("*")] for term in match[1].split("+")]
    whole = all(factor.isdecimal() for term in terms for factor in term)
    return str(sum(math.prod(map(int, term)) for term in terms)) if whole else match[0]
