"""`triga from-rlinf`."""

from collections.abc import Sequence
from typing import Any


def add_command(commands: Any) -> None:
    parser = commands.add_parser("from-rlinf", help="print the recipe for one of RLinf's configs")
    parser.add_argument("file", metavar="FILE", help="a YAML file in RLinf's config folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="RLinf's own overrides")
    parser.set_defaults(run=_print)


def _print(file: str, overrides: Sequence[str]) -> None:
    from triga_embodied.rlinf.recipe import convert  # It is slow to import, and every command loads this module.

    convert(file, overrides).print()
