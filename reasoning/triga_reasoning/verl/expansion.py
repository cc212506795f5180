"""From the words of a bash script, as tree-sitter parses them, to the texts that a command would be given."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from tree_sitter import Node

from triga_reasoning.verl import arithmetic
from triga_reasoning.verl.unknown import is_known, unknown, unset, without_unset

_PARAMETER = re.compile(
    r"\$\{(?P<length>#(?=\w))?(?P<name>\w+|[@*#])(?:\[(?P<index>[^]]*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|\^\^|,,|:|(?=\}))",
    re.ASCII,
)
_BRACE_LIST = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")


class Piece(NamedTuple):
    """A part of a word."""

    text: str
    quoted: bool
    splits: bool = False
    """Whether blanks in it separate words, as in the value of a variable that is not quoted."""
    begins_word: bool = False
    """Whether it is a further element of "${array[@]}"."""


@dataclass
class Scope:
    """The shell's variables. A plain one is an array of one element, and `@` holds the script's arguments."""

    variables: dict[str, list[str]] = field(default_factory=dict)

    def first(self, name: str) -> str:
        return (self.variables.get(name) or [unset(name)])[0]


def source_of(node: Node) -> str:
    return (node.text or b"").decode()


class Expander:
    """What turns a bash script's words into the texts that a command would get.

    `output_of` gives what the commands inside a $( ) would print.
    """

    def __init__(self, source: bytes, scope: Scope, output_of: Callable[[Node], str]) -> None:
        self._source, self._scope, self._output_of = source, scope, output_of

    def words(self, nodes: Sequence[Node]) -> list[str]:
        """Expand a command's words, and split what was not quoted."""
        return [word for group in self._adjacent(nodes) for word in _split(self._word(group))]

    def text(self, node: Node) -> str:
        """Expand a word without splitting it, as in an assignment."""
        return _joined(self._pieces(node, quoted=False))

    def pattern(self, node: Node) -> str:
        """Expand a word into a pattern for `fnmatch`, in which what was quoted stands for itself."""
        pieces = self._pieces(node, quoted=False)
        return "".join(re.sub(r"[*?[]", r"[\g<0>]", piece.text) if piece.quoted else piece.text for piece in pieces)

    def number(self, node: Node) -> int | None:
        """Return the value of a $(( )) or a (( ))."""
        inner = node.children[0].end_byte, node.children[-1].start_byte
        expression = _joined(self._between(node, *inner, quoted=True)).replace('"', "")
        return arithmetic.evaluate(expression, self._scope.first)

    def _adjacent(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Group the nodes that nothing separates but a continued line."""
        groups: list[list[Node]] = []
        for node in nodes:
            if groups and not self._source[groups[-1][-1].end_byte : node.start_byte].replace(b"\\\n", b""):
                groups[-1].append(node)
            elif node.type != "comment":
                groups.append([node])
        return groups

    def _word(self, nodes: Sequence[Node]) -> list[Piece]:
        pieces = [piece for node in nodes for piece in self._pieces(node, quoted=False)]
        bare = "".join("x" if piece.quoted or piece.splits else piece.text for piece in pieces)
        if _BRACE_LIST.search(bare):  # Bash would make several words of it.
            pieces.append(Piece(unknown(" (a list in braces)"), False))
        return pieces

    def _pieces(self, node: Node, quoted: bool) -> Iterator[Piece]:
        text = source_of(node)
        match node.type:
            case "raw_string" if not quoted:
                yield Piece(text[1:-1], True)
            case "raw_string" if "$" in text:  # Inside double quotes, single ones protect nothing.
                yield Piece(unknown(text), True)
            case "string":
                pieces = list(self._between(node, node.start_byte + 1, node.end_byte - 1, quoted=True))
                yield from pieces if text[1:-1] else [Piece("", True)]
            case "simple_expansion":
                yield from _literal(text[: text.index("$")], quoted)
                name = text.partition("$")[2]
                name, rest = (name[0], name[1:]) if name[0].isdigit() else (name, "")
                yield from _elements(self._value(name, None), quoted, name == "@")
                yield from _literal(rest, quoted)
            case "expansion":
                yield from _literal(text[: text.index("$")], quoted)
                yield from self._parameter(node, quoted)
            case "arithmetic_expansion":
                yield from _literal(text[: text.find("$")] if "$" in text else "", quoted)
                yield Piece(unknown(text) if (number := self.number(node)) is None else str(number), quoted)
            case "command_substitution":
                yield from _literal(text[: len(text) - len(text.lstrip())], quoted)
                yield Piece(self._output_of(node), quoted, splits=not quoted)
            case "ansi_c_string" | "process_substitution" | "translated_string":
                yield Piece(unknown(text), quoted)
            case "regex" | "extglob_pattern" if re.search(r"[$\"'(]", text):
                yield Piece(unknown(text), quoted)
            case _:
                yield from self._between(node, node.start_byte, node.end_byte, quoted)

    def _between(self, node: Node, start: int, end: int, quoted: bool) -> Iterator[Piece]:
        """Expand a stretch of a node. What lies outside its children is plain text."""
        for child in node.named_children:
            if start <= child.start_byte and child.end_byte <= end:
                yield from _literal(self._source[start : child.start_byte].decode(), quoted)
                yield from self._pieces(child, quoted)
                start = child.end_byte
        yield from _literal(self._source[start:end].decode(), quoted)

    def _value(self, name: str, index: str | None) -> list[str]:
        """Return the elements that a parameter stands for."""
        variables = self._scope.variables
        if name == "#":
            return [str(len(variables["@"]))]
        if name in ("@", "*") or index in ("@", "*"):
            return variables.get("@" if name == "*" else name, [])
        if name in ("?", "$", "!", "-", "RANDOM"):
            return [unknown(f"${name}")]
        if name.isdecimal() and name != "0":
            elements, position = variables["@"], int(name) - 1
        else:
            elements = variables.get(name, [])
            if (found := arithmetic.evaluate((index or "0").replace("$", ""), self._scope.first)) is None:
                return [unknown(f"${{{name}[{index}]}}")]
            position = found
        return [elements[position] if -len(elements) <= position < len(elements) else unset(name)]

    def _parameter(self, node: Node, quoted: bool) -> Iterator[Piece]:
        """Expand a ${ }."""
        text = source_of(node).lstrip()
        if not (head := _PARAMETER.match(text)):
            yield Piece(unknown(text), quoted)
            return
        name, index, operator = head["name"], head["index"], head["operator"]
        elements, is_array = self._value(name, index), "@" in (name, index)
        value = without_unset(" ".join(elements))
        start = node.end_byte - len(text.encode()) + len(head[0].encode())

        def operand() -> list[Piece]:
            pieces = self._between(node, start, node.end_byte - 1, quoted)
            return [piece._replace(splits=not piece.quoted) for piece in pieces]

        if not operator and not head["length"]:
            yield from _elements(elements, quoted, is_array)
        elif head["length"] and index in ("@", "*"):
            yield Piece(str(len(elements)), quoted)
        elif operator == ":":
            counts_from_zero = [self._scope.first("0"), *elements] if name == "@" else elements
            part = _slice(counts_from_zero if is_array else value, _joined(operand())) if is_known(value) else None
            yield from _elements([unknown(text)] if part is None else part, quoted, is_array)
        elif operator[-1:] in ("-", "=", "+", "?"):
            is_set = bool(value) if operator[0] == ":" else bool(elements) and elements != [unset(name)]
            if operator[-1] == "+":
                yield from operand() if is_set else [Piece("", quoted)]
            elif is_set or operator[-1] == "?":
                yield from _elements(elements, quoted, is_array)
            else:
                yield from (pieces := operand()) or [Piece("", quoted)]
                if operator[-1] == "=":
                    self._scope.variables[name] = [_joined(pieces)]
        else:
            argument = _joined(operand())
            edited = _edit(value, operator, argument) if is_known(elements[0] + argument if elements else "") else None
            yield Piece(unknown(text) if edited is None or len(elements) != 1 else edited, quoted, splits=not quoted)


def _edit(value: str, operator: str, argument: str) -> str | None:
    """Return ${value#argument} and the like, or None for a form that is not known here."""
    cuts = list(range(len(value) + 1))
    match operator:
        case "":
            return str(len(value))
        case "^^" | ",," if not argument:
            return value.upper() if operator == "^^" else value.lower()
        case "#" | "##":
            cuts = cuts if operator == "#" else cuts[::-1]
            return next((value[cut:] for cut in cuts if fnmatchcase(value[:cut], argument)), value)
        case "%" | "%%":
            cuts = cuts[::-1] if operator == "%" else cuts
            return next((value[:cut] for cut in cuts if fnmatchcase(value[cut:], argument)), value)
        case "/" | "//" if re.fullmatch(r"[^*?[#%/&]+(/[^/&]*)?", argument):
            old, _, new = argument.partition("/")
            return value.replace(old, new, 1 if operator == "/" else -1)
    return None


def _slice(whole: str | list[str], bounds: str) -> list[str] | None:
    """Return ${whole:start} or ${whole:start:length}, or None unless those are plain numbers."""
    if not re.fullmatch(r"\d+(:\d+)?", bounds):
        return None
    start, _, length = bounds.partition(":")
    part = whole[int(start) :][: int(length) if length else None]
    return [part] if isinstance(part, str) else part


def _elements(elements: Sequence[str], quoted: bool, is_array: bool) -> Iterator[Piece]:
    for at, element in enumerate(elements if is_array else [" ".join(elements)]):
        yield Piece(element, quoted, splits=not quoted, begins_word=at > 0)


def _literal(text: str, quoted: bool) -> Iterator[Piece]:
    """Take the backslashes out of plain text. Inside double quotes they escape only a few characters."""
    for at, part in enumerate(re.split(r'\\([$`"\\\n])' if quoted else r"\\(.)", text, flags=re.DOTALL)):
        is_escaped = at % 2 == 1
        if part and not (is_escaped and part == "\n"):
            yield Piece(part, quoted or is_escaped)


def _joined(pieces: Iterator[Piece] | Sequence[Piece]) -> str:
    return "".join(" " * piece.begins_word + piece.text for piece in pieces)


def _split(pieces: Sequence[Piece]) -> list[str]:
    """Join pieces into words. One that is empty disappears, unless some of it was quoted."""
    words, quoted = [""], [False]
    for piece in pieces:
        for at, part in enumerate(re.split(r"[ \t\n]+", piece.text) if piece.splits else [piece.text]):
            if at or piece.begins_word:
                words.append("")
                quoted.append(False)
            words[-1] += part
            quoted[-1] |= piece.quoted
    return [word for word, was_quoted in zip(words, quoted, strict=True) if was_quoted or without_unset(word)]
