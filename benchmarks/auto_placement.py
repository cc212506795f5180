"""Compare the choice of `placement=auto` with a run of every placement that it chooses among.

usage: .venv/bin/python benchmarks/auto_placement.py [simulator|engine|trainer ...] [--gpus N]

The workers are real ones on Ray, whose GPUs are only declared. Each call sleeps for a fixed time and a time for each
decision, while it holds its GPU. The role that the workload is named after has the most work.
"""

import argparse
import os
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import synthetic  # noqa: F401  registers its environment and policy
from ours import HERE, SYNTHETIC, step_seconds

from triga.cluster import choice, ray_node
from triga.cluster.placement import Cluster
from triga.config import recipes
from triga.results.folder import RunFolder

SIZES = ["rollout.groups=48", "env.steps=4", "run.steps=5", "run.max_lag=1", "trainer.microbatch_tokens=100000"]
TIMES = ("env.gpu_call_s", "env.gpu_row_s", "policy.act_s", "policy.act_row_s", "policy.score_s", "policy.score_row_s")
WORKLOADS = {
    "simulator": (0.05, 0.03, 0.05, 0.002, 0.2, 0.003),
    "engine": (0.02, 0.001, 0.5, 0.003, 0.2, 0.02),
    "trainer": (0.02, 0.002, 0.05, 0.002, 0.2, 0.04),
}


def train(settings: list[str], variables: dict[str, str]) -> tuple[float, str]:
    """Return the seconds of a step, and what the command said."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "synthetic", "train", SYNTHETIC, *settings, f"run.dir={folder}"]
        ended = subprocess.run(command, cwd=HERE, env=os.environ | variables, stderr=subprocess.PIPE, text=True)
        if ended.returncode:
            raise SystemExit(ended.stderr)
        return step_seconds(RunFolder(Path(folder))), ended.stderr


def compare(name: str, gpus: int, variables: dict[str, str]) -> str:
    settings = [*SIZES, *(f"{key}={seconds}" for key, seconds in zip(TIMES, WORKLOADS[name], strict=True))]
    auto_s, said = train([*settings, "placement=auto"], variables)
    print(said, file=sys.stderr)
    chosen, predicted_s = re.findall(r"The best is (.*), at ([\d.]+) s a step", said)[0]
    times = {chosen: auto_s}
    for candidate in choice.candidates(recipes.load(SYNTHETIC, settings), Cluster(1, gpus)):
        if candidate.settings not in times:
            times[candidate.settings] = train([*settings, *candidate.settings.split()], variables)[0]
        print(f"{times[candidate.settings]:.2f} s  {candidate.settings}", file=sys.stderr)
    best_s, worst_s, error = min(times.values()), max(times.values()), float(predicted_s) / auto_s - 1
    return f"| {name} | `{chosen}` | {auto_s / best_s:.2f} | {worst_s / best_s:.2f} | {error:+.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--gpus", type=int, default=3)
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    token = secrets.token_hex(16)
    print("| Bound by | Choice | Its step / the best | The worst / the best | Prediction |\n|---|---|---|---|---|")
    with ray_node.start(ray_node.LOOPBACK, token, options.gpus) as node:
        variables = ray_node.environment(ray_node.LOOPBACK, token) | {"RAY_ADDRESS": node.address}
        for name in options.workloads:
            print(compare(name, options.gpus, variables), flush=True)


if __name__ == "__main__":
    main()
