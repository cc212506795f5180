"""RECAP on a fixed log, against imitating that log's successful episodes. Neither has a simulator but to be evaluated.

usage: .venv/bin/python benchmarks/recap.py FOLDER [SEED ...]
"""

import json
import subprocess
import sys
from pathlib import Path

from triga_envs.adapters.demonstrations.lerobot import LeRobot

EPISODES, UPDATES, MINIBATCH = 400, 2000, 256
FROM_A_LOG = """
defaults: [base, policy: mlp, env: demonstrations, algorithm: recap, _self_]
env: {pixels: false, chunk: 5, num_envs: 256}
policy: {head: flow}
optim: {lr: 1e-3, minibatch_decisions: 256, decay: linear, final_lr_fraction: 0.2}
trainer: {precision: float32}
eval:
  record: 0
  episodes: 100
  sets:
    push: {env: {name: metaworld, id: push-v3, max_steps: 100, sparse: true, early_end: terminate}}
run: {steps: 4}
"""
RECAP = ["algorithm.gamma=0.98", "algorithm.lookahead=3", "algorithm.value_updates=1000", "rollout.groups=1"]
RECAP += [f"algorithm.updates={UPDATES // 4}"]
IMITATION = ["algorithm=sft", f"rollout.groups={UPDATES * MINIBATCH // 4 // 25}", "optim.epochs=25"]


def triga(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "triga", *map(str, arguments)], check=True, stdout=sys.stderr)


def successes(run: Path) -> list[float]:
    steps = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [step["eval/push/success"] for step in steps if "eval/push/success" in step]


def compare(folder: Path, seed: str) -> str:
    """A seed gives the same episodes each time, so the second recording is the successes of the first."""
    weak, log, successful, recipe = (folder / name for name in ("weak", "log", "successful", "recipe.yaml"))
    untrained = ["run.steps=1", "optim.lr=0", "rollout.groups=2", "algorithm.updates=1", "run.eval_every=0"]
    triga("train", "metaworld_recap_flow", *untrained, f"run.seed={seed}", f"run.dir={weak}")
    if not log.exists():
        triga("record", weak, "--episodes", EPISODES, "--to", log)
    logged = LeRobot(log, {}, None, scene_state=False)
    count = sum(bool(logged.column(episode, "next.success").any()) for episode in range(EPISODES))
    if not successful.exists():
        triga("record", weak, "--episodes", count, "--successes", "--to", successful)

    recipe.write_text(FROM_A_LOG)
    for name, data, settings in (("recap", log, RECAP), ("imitation", successful, IMITATION)):
        own = [f"env.id={data}", f"run.init_from={weak}", f"run.seed={seed}", f"run.dir={folder / name}"]
        triga("train", recipe, *settings, *own)
    recap, imitation = successes(folder / "recap"), successes(folder / "imitation")
    return f"| {seed} | {count} | {recap[0]:.0%} | {recap[-1]:.0%} | {imitation[-1]:.0%} |"


if __name__ == "__main__":
    print(f"| Seed | Successes in {EPISODES} | Before | RECAP | Imitating the successes |\n" + "|---" * 5 + "|")
    for seed in sys.argv[2:] or "012":
        print(compare(Path(sys.argv[1], seed), seed), flush=True)
