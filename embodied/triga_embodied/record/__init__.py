"""`triga record`: episodes of a policy, or of a simulator's scripted expert, as a LeRobot data set."""

import argparse

from triga.cli.arguments import add_overrides, add_step, lazy


def add_command(commands: argparse._SubParsersAction) -> None:
    record = commands.add_parser("record", help="write episodes of a policy or an expert as a LeRobot data set")
    record.add_argument("target", metavar="RUN|RECIPE")
    record.add_argument("--to", required=True, metavar="DIR", help="a new folder")
    record.add_argument("--episodes", type=int, default=50, metavar="N", help="how many to keep. Default: 50")
    record.add_argument("--expert", action="store_true", help="run the simulator's scripted expert, and no policy")
    record.add_argument("--successes", action="store_true", help="keep only the episodes that succeed")
    add_step(record)
    add_overrides(record)
    record.set_defaults(run=lazy("record", f"{__name__}.command"))
