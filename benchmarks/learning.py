"""Train small recipes with several seeds each, print a table, and draw docs/PLOT.png.

usage: python benchmarks/learning.py FOLDER [--plot learning|lift] [--seeds N]

Runs that FOLDER already holds are not repeated.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

PLOTS = {
    "learning": ("maniskill_ppo_smallvla", "arithmetic_grpo_smollm", "maniskill_ppo_mlp"),
    "lift": ("libero_ppo_smallvla", "metaworld_ppo_flow", "metaworld_grpo_tokens"),
}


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


def main(root: Path, plot: str, seeds: int) -> None:
    recipes = PLOTS[plot]
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(recipes), sharey=True)
    print("| Recipe | Seed | Before | After | Seconds |\n|---|---|---|---|---|")
    for recipe, panel in zip(recipes, panels, strict=True):
        for seed in range(seeds):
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
    figure.savefig(Path(__file__).parent.parent / f"docs/{plot}.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--plot", choices=PLOTS, default="learning")
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
