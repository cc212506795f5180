"""Measure SAC, RLPD, DSRL, DAgger and distillation, each beside its baseline, with three seeds.

usage: python benchmarks/few_episodes.py FOLDER [pendulum|reach|rlpd|dsrl|dagger|distill ...] [KEY=VALUE ...]

Settings go to every run, as in data.train=FOLDER for distill. Runs that FOLDER already holds are not repeated.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from triga.config import recipes

HERE = Path(__file__).parent
SEEDS = (0, 1, 2)
TRIGA = (sys.executable, "-m", "triga")
Lines = list[dict]


class Bench:
    def __init__(self, root: Path, seed: int, settings: Sequence[str]) -> None:
        self.root, self.seed, self._settings = root, seed, [*settings, f"run.seed={seed}"]

    def train(self, name: str, recipe: str, *settings: str) -> Lines:
        """Return a run's metrics. The last line also has its seconds from the command to its exit."""
        folder = self.root / f"{name}_{self.seed}"
        seconds = folder / "seconds"
        if not seconds.exists():
            shutil.rmtree(folder, ignore_errors=True)  # A resumed run's time would be too short.
            command = [*TRIGA, "train", recipe, "eval.record=0", *settings, *self._settings, f"run.dir={folder}"]
            started = time.monotonic()
            subprocess.run(command, check=True)
            seconds.write_text(str(time.monotonic() - started))
        lines = _read(folder / "metrics.jsonl")
        lines[-1]["seconds"] = float(seconds.read_text())
        return lines

    def train_sb3(self, name: str, recipe: str, *settings: str) -> Lines:
        file = self.root / f"{name}_{self.seed}.jsonl"
        if not file.exists():
            command = [sys.executable, HERE / "sb3_sac.py", recipe, *settings, *self._settings]
            file.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return _read(file)

    def record(self, name: str, *arguments: str) -> Path:
        """Record an expert's episodes, once for all seeds."""
        if not (folder := self.root / name).exists():
            subprocess.run([*TRIGA, "record", *arguments, "--expert", "--to", folder], check=True)
        return folder


def _read(file: Path) -> Lines:
    return [json.loads(line) for line in file.read_text().splitlines()]


def steps_to(lines: Lines, key: str, threshold: float) -> str:
    """Return the environment steps at the first evaluation that reached the threshold."""
    reached = (line.get("total_env_steps", 0) for line in lines if line.get(key, -1e9) >= threshold)
    return next((f"{steps:,}" for steps in reached), f"over {lines[-1]['total_env_steps']:,}")


def milliseconds_a_step(lines: Lines) -> str:
    return f"{1e3 * sum(line.get('time/step', 0) for line in lines) / lines[-1]['total_env_steps']:.1f}"


def beside_sb3(bench: Bench, name: str, key: str, threshold: float, *arguments: str) -> dict[str, str]:
    runs = {"Triga": bench.train(name, *arguments), "SB3": bench.train_sb3(f"{name}_sb3", *arguments)}
    figures = {f"{who}: steps to {threshold}": steps_to(lines, key, threshold) for who, lines in runs.items()}
    figures |= {f"{who}: ms a step": milliseconds_a_step(lines) for who, lines in runs.items()}
    return figures | {f"{who}: last {key}": f"{lines[-1][key]:.3g}" for who, lines in runs.items()}


def pendulum(bench: Bench) -> dict[str, str]:
    settings = ("gymnasium_sac_mlp", "run.eval_every=5", "eval.episodes=12")
    return beside_sb3(bench, "pendulum", "eval/return", -200, *settings)


def reach(bench: Bench) -> dict[str, str]:
    evaluation = ("env.max_steps=100", "eval.episodes=20")
    settings = ("metaworld_sac_mlp", *evaluation, "run.eval_every=10", "run.steps=110")
    figures = beside_sb3(bench, "reach", "eval/success", 0.9, *settings)
    ppo = bench.train("reach_ppo", "metaworld_ppo_mlp", *evaluation, "run.eval_every=2", "run.steps=20")
    return figures | {"PPO: steps to 0.9": steps_to(ppo, "eval/success", 0.9)}


def rlpd(bench: Bench) -> dict[str, str]:
    demonstrations = bench.record("drawer", "metaworld_rlpd_mlp", "--episodes", "20", "--successes")
    ours = bench.train("rlpd", "metaworld_rlpd_mlp", f"replay.demonstrations={demonstrations}")[-1]
    alone = bench.train("sparse_sac", "metaworld_rlpd_mlp", "algorithm=sac")[-1]
    return {
        "steps": f"{ours['total_env_steps']:,}",
        "RLPD": f"{ours['eval/success']:.0%}",
        "SAC alone": f"{alone['eval/success']:.0%}",
    }


def dsrl(bench: Bench) -> dict[str, str]:
    mixed = (f"env.id={HERE}/mixed_reach.py:MixedReach", "env.max_steps=80", "--episodes", "120")
    demonstrations = bench.record("mixed", "gymnasium_ppo_mlp", *mixed)
    flow = bench.train("flow", "metaworld_sft_flow", f"env.id={demonstrations}")
    steered = bench.train("dsrl", "metaworld_dsrl_flow", f"run.init_from={bench.root}/flow_{bench.seed}")
    return {
        "the flow alone": f"{flow[-1]['eval/metaworld/success']:.0%}",
        "under an untrained actor": f"{steered[0]['eval/success']:.0%}",
        "after DSRL": f"{steered[-1]['eval/success']:.0%}",
        "steps": f"{steered[-1]['total_env_steps']:,}",
    }


def dagger(bench: Bench) -> dict[str, str]:
    """Plain imitation gets as many labels, all at the start, and as many updates of the same size."""
    recipe = "metaworld_dagger_mlp"
    config, ours = recipes.load(recipe), bench.train("dagger", recipe)[-1]
    warmup = {
        "episodes": config.run.steps * config.rollout.groups,
        "epochs": round(config.algorithm.updates_per_decision * config.optim.minibatch_decisions),
        "minibatch_decisions": config.optim.minibatch_decisions,
        "lr": config.optim.lr,
    }
    settings = (f"warmup.{key}={value}" for key, value in warmup.items())
    plain = bench.train("imitation", recipe, "algorithm=sft", "run.steps=0", *settings)[-1]
    return {
        "labels": f"{ours['total_env_steps']:,}",
        "DAgger": f"{ours['eval/success']:.0%}",
        "its seconds": f"{ours['seconds']:.0f}",
        "plain imitation": f"{plain['eval/success']:.0%}",
    }


def distill(bench: Bench) -> dict[str, str]:
    lines = bench.train("distill", "gsm8k_distill_smollm")
    training = [line["teacher_kl"] for line in lines[1:]]
    quarter = len(training) // 4
    pairs = {
        "held out": (lines[0]["eval/teacher_kl"], lines[-1]["eval/teacher_kl"]),
        "first and last quarter of the steps": (fmean(training[:quarter]), fmean(training[-quarter:])),
    }
    return {name: f"{before:.3f} to {after:.3f} ({after / before - 1:+.0%})" for name, (before, after) in pairs.items()}


CASES: dict[str, Callable[[Bench], dict[str, str]]] = {
    case.__name__: case for case in (pendulum, reach, rlpd, dsrl, dagger, distill)
}


def main(root: Path, arguments: Sequence[str]) -> None:
    root.mkdir(parents=True, exist_ok=True)
    settings = [argument for argument in arguments if "=" in argument]
    for name in [argument for argument in arguments if "=" not in argument] or CASES:
        rows = [{"seed": str(seed)} | CASES[name](Bench(root, seed, settings)) for seed in SEEDS]
        print(f"\n{name}\n")
        for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else sys.exit(__doc__)
