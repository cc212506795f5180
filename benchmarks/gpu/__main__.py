"""Measure Triga and stock code on one GPU, and print a Markdown table of both figures, their ratio and the target.

The models have random weights, and are written under TMPDIR, which needs about 50 GB. The exit status is 1 if a
measurement failed. A missed target is not a failure.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from gpu.driver import Driver
from gpu.table import HEADER, ROWS, format_row

FAILURE_LINES = 30


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bash benchmarks/run.sh gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"The default is all of: {', '.join(ROWS)}.")
    parser.add_argument("--tiny", action="store_true", help="Rehearse on a CPU with tiny sizes, and give no verdict.")
    parser.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="Override settings on Triga's side, as in policy.compile=false.",
    )
    parser.add_argument(
        "--limit",
        type=float,
        default=1800,
        metavar="SECONDS",
        help="Stop a side that takes longer than this, with its loading and compiling. The default is %(default)s.",
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="Keep each side's output, with every call's time.")
    options = parser.parse_intermixed_args()
    for name in options.names:
        if name not in ROWS:
            parser.error(f"there is no {name}. Choose from: {', '.join(ROWS)}")
    for override in options.overrides:
        if "=" not in override:
            parser.error(f"--set takes KEY=VALUE, and got {override}. Put names before --set.")
    return options


def describe_gpu() -> str:
    """Return the GPU's name and torch's version, or exit if there is no GPU."""
    import torch

    if not torch.cuda.is_available():
        print(f"error: torch {torch.__version__} finds no GPU. Add --tiny to rehearse on a CPU.", file=sys.stderr)
        raise SystemExit(2)
    return f"Measured on one {torch.cuda.get_device_name()}, with torch {torch.__version__}."


def main() -> int:
    options = parse_options()
    print(
        "This is a rehearsal at tiny sizes on a CPU, so its figures mean nothing." if options.tiny else describe_gpu()
    )
    if options.overrides:
        print(f"Triga's side has `{' '.join(options.overrides)}`.")
    print(f"\n{HEADER}", flush=True)

    # Unwinding ends the running job and removes the models.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="triga-benchmark-") as folder:
        logs = options.logs or Path(folder)
        logs.mkdir(parents=True, exist_ok=True)
        driver = Driver(Path(folder), logs, options.tiny, options.overrides, options.limit)
        try:
            for name in options.names or ROWS:
                ours, stock = driver.measure(name, ROWS[name])
                print(format_row(ROWS[name], ours, stock, tiny=options.tiny), flush=True)
        finally:
            for label, failure in driver.failures.items():
                last_lines = failure.output.splitlines()[-FAILURE_LINES:]
                print(f"\n{label} failed: {failure.reason}.", *last_lines, sep="\n", file=sys.stderr)
    return 1 if driver.failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
