"""Train the small recipes with three seeds each, print a table, and draw docs/learning.png.

usage: python benchmarks/learning.py FOLDER

Runs that FOLDER already holds are not repeated.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

RECIPES = ("maniskill_ppo_smallvla", "arithmetic_grpo_smollm", "maniskill_ppo_mlp")
SEEDS = (0, 1, 2)


def measure(recipe: str, seed: int, folder: Path) -> tuple[list[dict], float]:
    """A run's metrics, and its seconds from the command to its exit."""
    seconds = folder / "seconds"
    if not seconds.exists():
        shutil.rmtree(folder, ignore_errors=True)  # a resumed run's time would be too short
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "triga", "train", recipe, f"run.seed={seed}", f"run.dir={folder}"], check=True
        )
        seconds.write_text(str(time.monotonic() - started))
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()], float(
        seconds.read_text()
    )


def main(root: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(RECIPES), sharey=True)
    print("| Recipe | Seed | Before | After | Seconds |\n|---|---|---|---|---|")
    for recipe, panel in zip(RECIPES, panels, strict=True):
        for seed in SEEDS:
            lines, seconds = measure(recipe, seed, root / f"{recipe}_{seed}")
            before, after = lines[0]["eval/success"], lines[-1]["eval/success"]
            print(f"| `{recipe}` | {seed} | {before:.1%} | {after:.1%} | {seconds:.0f} |", flush=True)
            for key, style in (("success", {"alpha": 0.4}), ("eval/success", {"marker": "o", "linestyle": ""})):
                points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
                label = f"{'held out' if key != 'success' else 'training'}, seed {seed}"
                panel.plot(*zip(*points, strict=True), color=f"C{seed}", label=label, **style)
        panel.set(title=recipe, xlabel="step", ylim=(-0.03, 1.03))
        panel.grid(alpha=0.2)
    panels[0].set_ylabel("success")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(Path(__file__).parent.parent / "docs/learning.png", dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
