"""Count the launches and bytes of the GPU benchmark's work, on a simulated card. They are counts, and not speeds.

usage: bash benchmarks/run.sh gpu_counts [MODEL ...] [--card H100|A100|L40S] [--set KEY=VALUE ...]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

SIMULATE = Path(__file__).parents[1] / "tests/simulated_gpu/simulate.py"


def main(models: list[str], card: str, overrides: list[str]) -> None:
    print("| Work | Launches | Kernels | GB read and written | Waits |\n|---|---|---|---|---|")
    for model in models:
        lines = subprocess.check_output([sys.executable, SIMULATE, card, "count", model, *overrides], text=True)
        rows = dict(map(json.loads, lines.splitlines()))
        del rows["cubins"]
        for title, counts in rows.items():
            figures = f"{counts['launches']:,} | {counts['kernels']:,} | {counts['bytes'] / 1e9:.0f}"
            print(f"| {title} | {figures} | {sum(counts['waits'].values())} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["oft", "openvla", "pi0", "qwen2"])
    parser.add_argument("--card", choices=["H100", "A100", "L40S"], default="H100")
    parser.add_argument("--set", nargs="*", default=[], dest="overrides")
    main(**vars(parser.parse_args()))
