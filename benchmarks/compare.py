"""Run Triga and a peer in turn on the same work, and print the ratio of their figures with its range over rounds."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import work

from triga_envs.render import vulkan
from triga_reasoning.data import generated

HERE = Path(__file__).parent.resolve()
PYTHONS = {"ours": sys.executable, "peers": HERE.parent / ".venv-peers/bin/python"}


class Comparison(NamedTuple):
    """Each side is FILE:MEASURE. The ratio is the first's figure over the second's."""

    unit: str
    first: str
    second: str | None = None


COMPARISONS = {
    "grpo_step": Comparison("s", "peers:grpo_step", "ours:grpo_step"),
    "arithmetic": Comparison("s", "peers:arithmetic", "ours:arithmetic"),
    "generation": Comparison("tokens/s", "ours:generation", "peers:generation"),
    "ppo_rate": Comparison("steps/s", "ours:ppo_rate", "peers:ppo_rate"),
    "push_cube": Comparison("s", "peers:push_cube", "ours:push_cube"),
    "push_cube_alike": Comparison("s", "peers:push_cube_alike", "ours:push_cube"),
    "vla_step": Comparison("s", "ours:vla_recomputed", "ours:vla_kept"),
    "collection": Comparison("steps/s", "ours:collection", "peers:simulator_rate"),
    **{
        f"scheduling_{workers}_lag_{lag}": Comparison(
            "s", f"ours:scheduled_{workers}_{lag}", f"ours:ideal_{workers}_{lag}"
        )
        for workers in (3, 16)
        for lag in (0, 1)
    },
    **{
        name: Comparison("s", f"ours:{name}_10", f"ours:{name}_1")
        for name in ("more_envs", "larger_batch", "larger_data")
    },
    "driver_memory": Comparison("GB", "ours:driver_memory_10", "ours:driver_memory_1"),
    "report_share": Comparison("%", "ours:report_share"),
    **{name: Comparison("s", f"ours:{name}") for name in ("help", "plan")},
}


def measure(side: str, device: str, seed: int, data: Path) -> tuple[float, float]:
    """Its figure, and in GB the largest sum of its processes' resident memory."""
    file, name = side.split(":")
    variables = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), "HF_HUB_DISABLE_TELEMETRY": "1"}
    variables |= {"THP_MEM_ALLOC_ENABLE": "1"}  # or page faults are a fifth of a large tensor's cost
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command, peak = [PYTHONS[file], HERE / f"{file}.py", name, device, str(seed), data], 0
    with tempfile.TemporaryFile("w+") as output:
        with psutil.Popen(command, stdout=output, stderr=output, env=os.environ | variables) as job:
            while job.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, sum(process.memory_info().rss for process in (job, *job.children(recursive=True))))
                time.sleep(0.2)
        output.seek(0)
        printed = output.read()
    if not (result := re.search(r"^result (\S+)$", printed, re.MULTILINE)):
        raise SystemExit(f"{printed}\n{side} failed.")
    return float(result[1]), peak / 1e9


def prepare(data: Path, gsm8k: str) -> None:
    command = [sys.executable, "-m", "triga", "data", gsm8k, "data.instruction=''"]
    rows = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines(keepends=True)
    (data / "gsm8k.jsonl").write_text("".join(rows[: work.GROUPS * work.GRPO_STEPS]))
    for split in ("train", "test"):
        problems = generated.problems(f"generated:min/{split}")
        lines = [json.dumps({"prompt": f"{problem.name} = ", "gold": problem.gold}) + "\n" for problem in problems]
        (data / f"min_{split}.jsonl").write_text("".join(lines))


def spread(values: list[float]) -> str:
    low, middle, high = (
        f"{value:.{max(0, 3 - len(f'{value:.0f}'))}f}"
        for value in (min(values), statistics.median(values), max(values))
    )
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(COMPARISONS)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="each with its own seed. Default: 3")
    parser.add_argument("--gsm8k", default="openai/gsm8k", metavar="SOURCE", help="as for `triga data`")
    options = parser.parse_args()
    if unknown := set(options.names) - COMPARISONS.keys():
        parser.error(f"there is no {min(unknown)}. Choose from: {', '.join(COMPARISONS)}")
    vulkan.choose_driver()  # for the peers too
    print("| Work | First | Second | Ratio | Host GB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as data:
        prepare(Path(data), options.gsm8k)
        for name in options.names or COMPARISONS:
            unit, *named = COMPARISONS[name]
            sides = list(filter(None, named))
            rounds = [
                [measure(side, options.device, seed, Path(data)) for side in sides] for seed in range(options.rounds)
            ]
            figures, memories = (
                [[result[at] for result in side] for side in zip(*rounds, strict=True)] for at in (0, 1)
            )
            cells = [f"{side}: {spread(values)} {unit}" for side, values in zip(sides, figures, strict=True)]
            cells += [spread([a / b for a, b in zip(*figures, strict=True)])] if len(sides) > 1 else ["", ""]
            print(f"| {name} | {' | '.join(cells)} | {' and '.join(f'{max(m):.2f}' for m in memories)} |", flush=True)


if __name__ == "__main__":
    main()
