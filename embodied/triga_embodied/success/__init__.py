"""Success from pictures: `triga fit-success`, and the classifier that it writes."""

import argparse

from triga.cli.arguments import add_overrides, lazy


def add_command(commands: argparse._SubParsersAction) -> None:
    fit = commands.add_parser("fit-success", help="train a classifier that sees success in a robot's pictures")
    fit.add_argument("data", metavar="DATA", help="a LeRobot data set of successes and failures")
    fit.add_argument("--to", required=True, metavar="DIR", help="a new folder")
    fit.add_argument("--updates", type=int, default=1500, metavar="N", help="Default: 1500")
    add_overrides(fit)
    fit.set_defaults(run=lazy("fit_success", f"{__name__}.fitting"))
