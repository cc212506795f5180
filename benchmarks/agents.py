"""What agents cost.

usage: .venv/bin/python benchmarks/agents.py harness   a step of the word game, as a harness and as a TextEnv
       .venv/bin/python benchmarks/agents.py tools     collecting 512 episodes that each wait a second for a tool
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STEPS, ROUNDS, EPISODES = 4, 2, 512
SLOW_TOOL = '''
import time

def calculate(expression: str) -> str:
    """Works it out.

    Args:
        expression: What.
    """
    time.sleep(1)
    return "42"
'''


def train(folder: Path, *arguments: str) -> list[dict[str, float]]:
    """Return the metrics of each step but the first, which also starts things."""
    settings = [f"run.dir={folder}", f"run.steps={STEPS}", "run.eval_every=0", "run.save_every=0"]
    subprocess.run(
        [sys.executable, "-m", "triga", "train", *arguments, *settings], cwd=ROOT, check=True, capture_output=True
    )
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()][1:]


def harness(folder: Path) -> None:
    """Both sample the same tokens, and so train on the same batches. They take turns, as a machine's speed drifts."""
    ways = {"TextEnv": [], "Harness": ["env=agent", "env.id=examples/reasoning/word_game_agent.py:play"]}
    steps: dict[str, list[dict[str, float]]] = {name: [] for name in ways}
    for attempt in range(ROUNDS):
        for name, own in ways.items():
            steps[name] += train(folder / f"{name}_{attempt}", "examples/reasoning/word_game.yaml", *own)
    print("| | Seconds a step | Of which collecting | Tokens |\n|---|---|---|---|")
    for name, lines in steps.items():
        means = (statistics.fmean(line[key] for line in lines) for key in ("time/step", "time/collect", "tokens"))
        print(f"| {name} | {' | '.join(f'{mean:.2f}' for mean in means)} |")


def tools(folder: Path) -> None:
    """The model is a tiny one that has learned its call by heart, so that the time is not a model's."""
    sys.path.append(str(ROOT / "tests/support"))
    import parrot

    (folder / "tool.py").write_text(SLOW_TOOL)
    (folder / "rows.jsonl").write_text(json.dumps({"question": "6*7? Use the tool.", "answer": 42}))
    settings = [
        f"policy.path={parrot.write(folder) / 'plain'}",
        f"data.train={folder / 'rows.jsonl'}",
        "data.instruction=''",
    ]
    settings += [f"tools=['{folder / 'tool.py'}:calculate']", "rollout.turns=2", "rollout.max_new_tokens=80"]
    settings += [f"rollout.groups={EPISODES // 8}", "rollout.group_size=8", "rollout.temperature=0.3"]
    lines = train(folder / "run", "math_grpo", *settings)
    calls, seconds = (statistics.fmean(line[key] for line in lines) for key in ("tool/calls", "time/collect"))
    print(f"{lines[0]['episodes']} episodes, with {calls:.2f} calls each, were collected in {seconds:.2f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"harness": harness, "tools": tools}[sys.argv[1]](Path(scratch))
