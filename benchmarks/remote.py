"""What robots get from a run with `env=remote`.

usage: .venv/bin/python benchmarks/remote.py latency [RECIPE ...]    8 clients at 30 Hz, while the run trains and saves
       .venv/bin/python benchmarks/remote.py corrections [SEED ...]  the simulated SO-101, with help and without

`corrections` needs LeRobot's venv, which `bash tests/run.sh back_ends lerobot` makes.
"""

import itertools
import json
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests/support"))

from remote_robots import ARM, Caller, training  # noqa: E402

CLIENTS, HERTZ, SECONDS, EPISODE_STEPS = 8, 30, 30, 90
WINDOW, MOST_EPISODES = 10, 150


def waits(port: int, number: int) -> list[float]:
    """Return the milliseconds that one robot has waited for each of its actions."""
    robot, rng, waited = Caller(port), np.random.default_rng(number), []
    time.sleep(rng.uniform(0, EPISODE_STEPS / HERTZ))
    due = time.monotonic()
    for step in range(SECONDS * HERTZ):
        request = {"observation/state": rng.normal(size=6), "reward": rng.uniform() * bool(step % EPISODE_STEPS)}
        if step and not step % EPISODE_STEPS:
            robot.infer(request | {"done": True})  # It is answered once the episode is on disk, and has no actions.
            due = time.monotonic()
        started = time.monotonic()
        robot.infer(request)
        waited.append(1000 * (time.monotonic() - started))
        due += 1 / HERTZ
        time.sleep(max(0, due - time.monotonic()))
    return waited


def latency(*recipes: str) -> None:
    print("| Recipe | Median, ms | 99th percentile | Longest | Steps, each saved | Trainer busy |\n" + "|---" * 6 + "|")
    for recipe in recipes or ("remote_ppo", "remote_rlpd"):
        with tempfile.TemporaryDirectory() as folder:
            with (
                training(folder, recipe, *ARM, "rollout.groups=4", "run.save_every=1") as run,
                ThreadPoolExecutor(CLIENTS) as pool,
            ):
                waited = np.concatenate(list(pool.map(waits, [run.port] * CLIENTS, range(CLIENTS))))
            steps = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        busy = np.average([step["perf/trainer_busy"] for step in steps], weights=[step["time/step"] for step in steps])
        figures = " | ".join(f"{each:.1f}" for each in np.percentile(waited, [50, 99, 100]))
        print(f"| `{recipe}` | {figures} | {len(steps)} | {busy:.0%} |", flush=True)


def episodes_to_learn(seed: str, corrections: str) -> int | None:
    """Return after how many episodes 9 of the last 10 have succeeded with no help, the demonstrations included."""
    with tempfile.TemporaryDirectory() as folder, training(folder, "remote_rlpd", *ARM, f"run.seed={seed}") as run:
        options = [f"--port={run.port}", f"--seed={seed}", corrections, f"--episodes={MOST_EPISODES}", "--fps=120"]
        command = [ROOT / ".venv-lerobot/bin/python", ROOT / "examples/embodied/simulated_arm.py", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as scene:
            unaided = []
            for line in scene.stdout or ():
                unaided.append(line.split()[-1] == "success")
                if sum(unaided[-WINDOW:]) >= 0.9 * WINDOW:
                    scene.send_signal(signal.SIGINT)
                    scene.communicate()
                    return len(unaided)
    assert len(unaided) == MOST_EPISODES
    return None


def corrections(*seeds: str) -> None:
    print("| Seed | Episodes to 90%, with corrections | Without |\n|---|---|---|")
    for seed in seeds or "012":
        counts = itertools.starmap(episodes_to_learn, [(seed, "--corrections"), (seed, "--no-corrections")])
        print(f"| {seed} | {' | '.join(str(count or f'over {MOST_EPISODES}') for count in counts)} |", flush=True)


if __name__ == "__main__":
    {"latency": latency, "corrections": corrections}[sys.argv[1]](*sys.argv[2:])
