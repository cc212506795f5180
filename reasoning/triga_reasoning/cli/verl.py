"""`triga from-verl`."""

import sys
from collections.abc import Sequence
from typing import Any


def add_command(commands: Any) -> None:
    parser = commands.add_parser("from-verl", help="print the recipe for a verl script or command line")
    parser.add_argument("arguments", nargs="+", metavar="SCRIPT|key=value")
    parser.set_defaults(run=_print)


def _print(arguments: Sequence[str]) -> None:
    from triga_reasoning.verl.recipe import convert  # It is slow to import, and every command loads this module.

    recipe, notes = convert(arguments)
    print(recipe, end="")
    for note in notes:
        print(f"not carried over: {note}", file=sys.stderr)
