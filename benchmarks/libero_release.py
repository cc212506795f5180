"""LIBERO's step and its change of task, against an earlier commit's, on tasks of every suite.

usage: python benchmarks/libero_release.py [--against COMMIT]

The two take turns, suite by suite, each in a new process. A step draws no frame. A change of task is a reset, its ten
settle steps and one 64 px frame. Each task is visited twice, and the first visit builds its scene, from the cache
folder if that has it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
SUITES = ("spatial", "object", "goal", "10", "90")
TASKS, STEPS = (0, 3, 7), 60
MEASURES = ("step", "change of task", "first visit")


def reach_and_grasp() -> np.ndarray:
    """[steps, 7]: down among the objects with open fingers, and then a wander with closed ones."""
    actions = np.random.default_rng(0).uniform(-0.4, 0.4, (STEPS // 5, 7)).repeat(5, 0)
    actions[: STEPS // 2, 2] = -0.6
    actions[:, 6] = np.where(np.arange(STEPS) < STEPS // 2, -1, 1)
    return actions.astype(np.float32)


def measure(suite: str) -> dict[str, float]:
    """Return the mean seconds of each measure, with whichever `triga_envs` is first on the path."""
    from triga_envs.adapters import libero

    simulator = libero.make("+".join(f"{suite}/{task}" for task in (*TASKS, 9)), image_size=64, wrist_camera=False)
    simulator.reset(len(TASKS), 0)  # which loads the libraries and the compiled code
    simulator.observe()
    seconds: dict[str, list[float]] = {name: [] for name in MEASURES}
    for visit in ("first visit", "change of task"):
        for task in range(len(TASKS)):
            started = time.perf_counter()
            simulator.reset(task, 0)
            simulator.observe()
            seconds[visit].append(time.perf_counter() - started)
            for action in reach_and_grasp():
                started = time.perf_counter()
                simulator.step(action)
                seconds["step"].append(time.perf_counter() - started)
    return {name: statistics.mean(values) for name, values in seconds.items()}


def measure_apart(tree: Path, suite: str) -> dict[str, float]:
    command = [sys.executable, __file__, "--measure", suite]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree / "envs")}, text=True)
    return json.loads(printed.splitlines()[-1])


def compare(commit: str) -> None:
    ratios: dict[str, list[float]] = {name: [] for name in MEASURES}
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", commit, "envs"], cwd=ROOT)
        subprocess.run(["tar", "--extract", "--directory", earlier], input=archive, check=True)
        for suite in SUITES:
            before, now = measure_apart(Path(earlier), suite), measure_apart(ROOT, suite)
            times = (f"{name} {1000 * before[name]:.1f} → {1000 * now[name]:.1f} ms" for name in MEASURES)
            print(f"{suite}: {', '.join(times)}", flush=True)
            for name in MEASURES:
                ratios[name].append(before[name] / now[name])
    for name, values in ratios.items():
        print(f"A {name} is {statistics.mean(values):.1f}x as fast ({min(values):.1f} to {max(values):.1f} by suite).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="613bbbc")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.measure))) if arguments.measure else compare(arguments.against)
