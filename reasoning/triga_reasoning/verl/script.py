"""Following a bash script to the commands that it would start. Nothing is run.

Where a condition cannot be told, both ways are followed. A variable on which they disagree is then unknown.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from triga_envs import UserError
from triga_reasoning.verl import conditions
from triga_reasoning.verl.conditions import Truth
from triga_reasoning.verl.expansion import Expander, Scope, source_of
from triga_reasoning.verl.unknown import is_known, unknown, without_unset

MOST_BYTES = 2**20
_MOST_STATEMENTS = 20_000
_NAME = re.compile(rb"[A-Za-z_]\w*|[\d@]")
_LIST_AS_DEFAULT = re.compile(rb'(\$\{\w+:?[-=])\[((?:"[^"\n]*"|[, ])+)]}')
_SHELLS = ("bash", "sh", "/bin/bash")
_SILENT = ("set", "ulimit", "mkdir", "trap", "shopt", "wait", ":", "true")
"""Commands that print nothing, and are taken to succeed."""


class _Leave(Exception):
    """An `exit`, `return`, `break` or `continue`."""


def commands(script: Path, arguments: Sequence[str] = ()) -> list[list[str]]:
    """Return the words of each command that a script may start."""
    variables = {name: [value] for name, value in os.environ.items()} | {"PWD": [str(Path.cwd())]}
    shell = _Shell(script, Scope(variables | {"0": [str(script)], "@": list(arguments)}))
    try:
        with _until("exit", "return", "break", "continue"):
            shell.run_file(script)
    except RecursionError:
        raise UserError(f"{script} is nested too deeply to follow.") from None
    return shell.started


def _parse(text: str, name: str) -> tuple[bytes, Node]:
    """Return a script's source and its tree.

    tree-sitter takes the second $ of `$a/$b/c` for plain text. Such variables get braces, and it parses again.
    Nor does it read a default that is a list, as in `${a:-["b"]}`, unless the brackets are in quotes too.
    """
    source, parser = f"{text}\n\n".encode(), Parser(Language(tree_sitter_bash.language()))
    if parser.parse(source).root_node.has_error:
        source = _LIST_AS_DEFAULT.sub(rb'\1"["\2"]"}', source)
    while strays := list(_stray_dollars(root := parser.parse(source).root_node, source)):
        for stray in reversed(strays):
            source = b"%s{%s}%s" % (source[: stray.start()], stray[0], source[stray.end() :])
    if (fault := root).has_error:
        while inner := next((child for child in fault.children if child.has_error), None):
            fault = inner
        place = f"{name}:{fault.start_point.row + 1}"
        raise UserError(f"{place} cannot be parsed as bash. Give verl's key=value settings in place of the script.")
    return source, root


def _stray_dollars(node: Node, source: bytes) -> Iterator[re.Match[bytes]]:
    for child in node.children:
        if child.type == "$" and node.type != "simple_expansion" and (name := _NAME.match(source, child.end_byte)):
            yield name
        yield from _stray_dollars(child, source)


@contextmanager
def _until(*kinds: str) -> Iterator[None]:
    try:
        yield
    except _Leave as leave:
        if str(leave) not in kinds:
            raise


class _Shell:
    def __init__(self, script: Path, scope: Scope) -> None:
        self._script, self._scope, self._source = script, scope, b""
        self._functions: dict[str, tuple[bytes, Node]] = {}
        self._hidden: list[dict[str, list[str] | None]] = []
        """For each function that is running, what its local variables were outside it."""
        self._printed: list[str] = []
        self._statements = 0
        self._exported, self._exports_all = {*os.environ, "PWD"}, False
        self.started: list[list[str]] = []

    @property
    def _expand(self) -> Expander:
        return Expander(self._source, self._scope, self._output_of)

    @contextmanager
    def _reading(self, source: bytes) -> Iterator[None]:
        outer, self._source = self._source, source
        try:
            yield
        finally:
            self._source = outer

    def run_file(self, file: Path) -> Truth:
        try:
            if file.stat().st_size > MOST_BYTES:
                raise UserError(f"{file} is larger than a script may be, which is {MOST_BYTES} bytes.")
            text = file.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"{file} cannot be read: {error}") from None
        self._scope.variables["BASH_SOURCE"] = [str(file)]
        return self._run_text(text, str(file))

    def _run_text(self, text: str, name: str) -> Truth:
        source, root = _parse(text, name)
        with self._reading(source):
            return self._run(root)

    def _run_all(self, nodes: Sequence[Node]) -> Truth:
        status: Truth = True
        for node in nodes:
            status = self._run(node) if node.type != "comment" else status
        return status

    def _run(self, node: Node) -> Truth:
        """Follow one statement, and return whether it succeeds."""
        self._statements += 1
        if self._statements > _MOST_STATEMENTS:
            raise UserError(f"{self._script} does not end within {_MOST_STATEMENTS} statements.")
        inner = node.named_children
        match node.type:
            case "program" | "do_group" | "variable_assignments" | "else_clause":
                return self._run_all(inner)
            case "compound_statement" if node.children[0].type == "{":
                return self._run_all(inner)
            case "compound_statement" | "test_command":
                return self._test(node)
            case "command":
                return self._command(node)
            case "variable_assignment":
                self._assign(node)
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                for name in inner:
                    self._scope.variables.pop(source_of(name), None)
            case "redirected_statement":
                return self._redirected(node)
            case "negated_command":
                return conditions.negated(self._run_all(inner))
            case "list":
                return self._list(node)
            case "subshell":
                return self._in_subshell(lambda: self._run_all(inner))
            case "pipeline":
                return [self._in_subshell(partial(self._run_all, [stage])) for stage in inner][-1]
            case "function_definition":
                self._functions[source_of(inner[0])] = self._source, node.children_by_field_name("body")[0]
            case "if_statement":
                self._if([node, *(clause for clause in inner if clause.type.endswith("_clause"))])
            case "case_statement":
                self._case(self._expand.text(inner[0]), [item for item in inner if item.type == "case_item"])
            case "for_statement":
                self._for(node)
            case "while_statement":
                self._while(node)
            case _:
                self._perhaps(node, lambda: self._run_all(node.children_by_field_name("body")), forget=True)
                return None
        return True

    # Variables

    def _assign(self, node: Node) -> None:
        target, values = node.named_children[0], node.children_by_field_name("value")
        name, variables = source_of(target).partition("[")[0], self._scope.variables
        before = variables.get(name, []) if node.children[1].type == "+=" else []
        if target.type == "subscript":
            variables[name] = [unknown(source_of(target))]
        elif values and values[0].type == "array":
            variables[name] = before + self._expand.words(values[0].named_children)
        else:
            text = "".join(map(self._expand.text, values))
            if values and re.match("~(/|$)", source_of(values[0])):
                text = self._scope.first("HOME") + text[1:]
            variables[name] = ["".join(before[:1]) + text, *before[1:]]
        self._exported |= {name} if self._exports_all else set()
        if len(" ".join(variables[name])) > MOST_BYTES:
            raise UserError(f"{self._script} makes {name} longer than {MOST_BYTES} characters.")

    def _declare(self, node: Node) -> None:
        for child in node.named_children:
            name = source_of(child).partition("=")[0].removesuffix("+")
            if node.children[0].type == "local" and self._hidden:
                self._hidden[-1].setdefault(name, self._scope.variables.get(name))
            if node.children[0].type == "export":
                self._exported.add(name)
            if child.type == "variable_assignment":
                self._assign(child)

    def _assign_for_one_command(self, command: Node) -> list[str]:
        """Make the assignments that stand before a command, and return their names."""
        assignments = [child for child in command.named_children if child.type == "variable_assignment"]
        for assignment in assignments:
            self._assign(assignment)
        return [source_of(assignment.named_children[0]) for assignment in assignments]

    def _forget(self, names: Sequence[str], reason: str) -> None:
        self._scope.variables |= {name: [unknown(f"${name}, {reason}")] for name in names}

    # Commands

    def _redirected(self, node: Node) -> Truth:
        """Follow a statement with redirections. Words after one's target still belong to the command."""
        body, redirections = node.child_by_field_name("body"), node.children_by_field_name("redirect")
        later = [word for each in redirections for word in each.children_by_field_name("destination")[1:]]
        if body and body.type == "command":
            return self._command(body, later)
        return self._run(body) if body else None

    def _command(self, node: Node, later: Sequence[Node] = ()) -> Truth:
        nodes = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *later]
        words = self._expand.words(nodes)
        name, *arguments = words or [":"]
        variables = self._scope.variables
        match [name, *arguments]:
            case _ if name in self._functions:
                return self._call(name, arguments, node)
            case ["exit" | "return" | "break" | "continue", *_]:
                raise _Leave(name)
            case ["false"]:
                return False
            case ["test", *_]:
                return conditions.test(arguments, patterns=False)
            case ["shift", *count] if "".join(count).isdecimal() or not count:
                variables["@"] = variables["@"][int("".join(count) or 1) :]
            case ["set", "--", *rest]:
                variables["@"] = rest
            case ["set", "-a" | "+a" as option]:
                self._exports_all = option == "-a"
            case ["cd", folder] if is_known(folder):
                variables["PWD"] = [os.path.normpath(Path(self._scope.first("PWD"), folder))]
            case ["cd", *_]:
                self._forget(["PWD"], "after a cd")
            case ["read" | "mapfile" | "readarray" | "getopts" | "let", *_] | ["printf", "-v", *_]:
                self._forget(re.findall(r"(?<![\w-])[^\W\d]\w*", " ".join(arguments)), f"which {name} sets")
                return None
            case ["echo", *_] if not "".join(arguments).startswith("-"):
                self._printed.append(" ".join(arguments))
            case ["pwd"]:
                self._printed.append(self._scope.first("PWD"))
            case ["dirname" | "basename", path] | ["dirname" | "basename", "--", path] if is_known(path):
                self._printed.append(str(Path(path).parent) if name == "dirname" else Path(path).name)
            case ["eval", *_]:
                return self._run_text(" ".join(arguments), "the text of an eval")
            case ["source" | ".", path, *_] if file := self._find(path):
                with _until("return"):
                    self.run_file(file)
            case _ if name not in _SILENT:
                return self._start(words, node)
        return True

    def _start(self, words: list[str], node: Node) -> Truth:
        """Note a program's command. If that is bash, perhaps behind `srun` or the like, follow its script too."""
        at = next((at for at, word in enumerate(words) if word in _SHELLS), len(words))

        def follow() -> Truth:
            passed_on = {*self._exported, *self._assign_for_one_command(node), "0"}
            inherited = {name: value for name, value in self._scope.variables.items() if name in passed_on}
            self._scope.variables = inherited | {"@": []}
            match words[at + 1 :]:
                case ["-c" | "-lc", text, *_]:
                    self._run_text(text, "the text after bash -c")
                case [path, *arguments] if file := self._find(path):
                    self._scope.variables |= {"0": [str(file)], "@": arguments}
                    self.run_file(file)
                case _:
                    self.started.append(words)
            return None

        self._in_subshell(follow)
        self._printed.append(unknown(source_of(node)))
        return None

    def _find(self, path: str) -> Path | None:
        places = (Path(folder, path) for folder in (self._scope.first("PWD"), self._script.parent))
        return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113  A name may be too long.

    def _call(self, name: str, arguments: list[str], command: Node) -> Truth:
        (source, body), outside = self._functions[name], dict(self._scope.variables)
        self._hidden.append({name: outside.get(name) for name in ("@", *self._assign_for_one_command(command))})
        self._scope.variables["@"] = arguments
        try:
            with self._reading(source), _until("return"):
                return self._run(body)
            return None
        finally:
            restored = self._scope.variables | self._hidden.pop()
            self._scope.variables = {name: value for name, value in restored.items() if value is not None}

    def _in_subshell(self, action: Callable[[], Truth]) -> Truth:
        before, self._scope.variables = self._scope.variables, dict(self._scope.variables)
        try:
            with _until("exit", "return"):
                return action()
            return None
        finally:
            self._scope.variables = before

    def _output_of(self, node: Node) -> str:
        outer, self._printed = self._printed, []
        self._in_subshell(lambda: self._run_all(node.named_children))
        output, self._printed = "\n".join(self._printed), outer
        return output if is_known(output) and output else unknown(source_of(node).strip())

    # Branches and loops

    def _test(self, node: Node) -> Truth:
        opening, expand = node.children[0].type, self._expand
        if opening == "((":
            self._forget(re.findall(r"(\w+)\s*(?:\+\+|--|[-+*/]?=(?!=))", source_of(node)), "which (( )) sets")
            return None if (number := expand.number(node)) is None else number != 0
        words: list[str] = []
        for leaf in _operands_and_operators(node.children[1:-1]):
            is_pattern = opening == "[[" and words[-1:] in (["="], ["=="], ["!="])
            words.append(expand.pattern(leaf) if is_pattern else expand.text(leaf))
        return conditions.test(words, patterns=opening == "[[")

    def _branch(self, truth: Truth, node: Node, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """Take one way or the other. If it may be either, take both, unless one of them only leaves."""
        if truth is not None:
            then() if truth else otherwise()
            return
        before, ends, left = self._scope.variables, [], None
        for way in (then, otherwise):
            self._scope.variables = dict(before)
            try:
                way()
            except _Leave as leave:
                if str(leave) == "exit":
                    left = leave
                    continue
            ends.append(self._scope.variables)
        if not ends:
            raise left or _Leave("exit")
        first, last = ends[0], ends[-1]
        self._scope.variables = first
        differing = [name for name in first | last if first.get(name) != last.get(name)]
        self._forget(differing, f"which depends on line {node.start_point.row + 1}")

    def _perhaps(self, node: Node, action: Callable[[], object], *, forget: bool = False) -> None:
        """Follow what may or may not happen. With `forget`, so may any assignment in the head of a loop."""
        if forget:
            self._forget(re.findall(r"(\w+)\s*=", source_of(node).partition("\n")[0]), "which a loop sets")
        self._branch(None, node, action, lambda: None)

    def _list(self, node: Node) -> Truth:
        first, joint, second = (child for child in node.children if child.type != "comment")
        statuses = [self._run(first)]
        goes_on = statuses[0] if joint.type == "&&" else conditions.negated(statuses[0])
        self._branch(goes_on, node, lambda: statuses.append(self._run(second)), lambda: None)
        return conditions.all_of(statuses) if joint.type == "&&" else conditions.any_of(statuses)

    def _if(self, clauses: Sequence[Node]) -> None:
        if not clauses or clauses[0].type == "else_clause":
            self._run_all(clauses)
            return
        clause = clauses[0]
        then = next(child for child in clause.children if child.type == "then").start_byte
        own = [child for child in clause.named_children if not child.type.endswith("_clause")]
        truth = self._run_all([child for child in own if child.start_byte < then])
        body = [child for child in own if child.start_byte > then]
        self._branch(truth, clause, lambda: self._run_all(body), lambda: self._if(clauses[1:]))

    def _case(self, text: str, items: Sequence[Node]) -> None:
        if not items:
            return
        patterns = items[0].children_by_field_name("value")
        truth = conditions.any_of(conditions.matches(text, self._expand.pattern(each)) for each in patterns)
        body = [child for child in items[0].named_children if child not in patterns]
        self._branch(truth, items[0], lambda: self._run_all(body), lambda: self._case(text, items[1:]))

    def _for(self, node: Node) -> None:
        given = node.children_by_field_name("value")
        with _until("break"):
            for value in self._expand.words(given) if given else self._scope.variables["@"]:
                is_plain = is_known(without_unset(value)) and "*" not in value
                self._scope.variables[source_of(node.named_children[0])] = [value if is_plain else unknown(value)]
                with _until("continue"):
                    self._run(node.named_children[-1])

    def _while(self, node: Node) -> None:
        *condition, body = node.named_children
        wanted = node.children[0].type == "while"
        with _until("break"):
            # `while true` waits for something outside the script, so it is followed once, as any doubtful loop is.
            while (truth := self._run_all(condition)) == wanted and source_of(condition[0]) not in ("true", ":"):
                with _until("continue"):
                    self._run(body)
            if truth in (None, wanted):
                self._perhaps(node, lambda: self._run(body))


def _operands_and_operators(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yield the words of a test in their order, whatever precedence the parser gave them."""
    for node in nodes:
        if node.type in ("binary_expression", "unary_expression", "parenthesized_expression"):
            yield from _operands_and_operators(node.children)
        else:
            yield node
