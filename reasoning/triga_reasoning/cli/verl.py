"""`triga from-verl`."""

from collections.abc import Sequence
from typing import Any

from triga_envs.errors import not_installed


def add_command(commands: Any) -> None:
    parser = commands.add_parser("from-verl", help="print the recipe for a verl script or command line")
    parser.add_argument("arguments", nargs="+", metavar="SCRIPT|key=value")
    parser.set_defaults(run=_print)


def _print(arguments: Sequence[str]) -> None:
    try:
        from triga_reasoning.verl.recipe import convert  # It is slow to import, and every command loads this module.
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("tree_sitter"):
            raise
        raise not_installed(
            "The parser of bash scripts, in Triga's extra `verl`,", "tree-sitter tree-sitter-bash"
        ) from None

    convert(arguments).print()
