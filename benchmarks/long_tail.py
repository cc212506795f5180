"""How busy simulators and engines stay when one episode in sixteen is twenty times as long as the rest.

usage: .venv/bin/python benchmarks/long_tail.py [robots|text ...]

A simulator's step and a decoding pass only sleep, and all else is real. "Busy" is the share of the simulators' time,
or of the engine's rows' time, that goes into episodes that are trained on. So every overhead counts as idle.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

HERE = Path(__file__).resolve().parent
ONE_IN, TIMES_AS_LONG, SLOTS, LAG = 16, 20, 16, 16
SHORT_STEPS, STEP_S = 4, 0.1
SHORT_TOKENS, DECODE_S = 8, 0.1


class Sleeper(gymnasium.Env):
    """An episode is long if its seed divides by sixteen."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self._left = SHORT_STEPS * (1 if (seed or 0) % ONE_IN else TIMES_AS_LONG)
        return np.zeros(2, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        time.sleep(STEP_S)
        self._left -= 1
        return np.zeros(2, np.float32), float(action[0]), not self._left, False, {}


gymnasium.register("Sleeper-v0", "long_tail:Sleeper", max_episode_steps=SHORT_STEPS * TIMES_AS_LONG)


def robots(folder: Path) -> list[str]:
    simulators = ["env.id=long_tail:Sleeper-v0", f"env.num_envs={SLOTS}", f"env.processes={SLOTS}"]
    return ["gymnasium_ppo_mlp", *simulators, "rollout.horizon=null", "optim.epochs=1"]


def text(folder: Path) -> list[str]:
    """Write a Llama that counts down from its prompt's number, and ends at 0."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    size = SHORT_TOKENS * TIMES_AS_LONG + 16
    words = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", chat_template=template)
    shape = {"hidden_size": size, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=size, eos_token_id=0, **shape))
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(torch.eye(size))
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.lm_head.weight.copy_(5 * torch.eye(size).roll(1, 1))
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    # The first token needs no decoding pass.
    counts = [1 + SHORT_TOKENS * (1 if row else TIMES_AS_LONG) for row in range(ONE_IN)]
    rows = [{"question": f"{row + 1} {count}", "answer": "1"} for row, count in enumerate(counts)]
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    data = [f"data.train={folder / 'rows.jsonl'}", "data.instruction=''", "reward.processes=0"]
    engine = [f"engine.batch_decisions={SLOTS}", f"env.num_envs={2 * SLOTS}", f"rollout.max_new_tokens={size}"]
    return ["math_grpo", f"policy.path={folder / 'model'}", "algorithm=ppo", "optim.lr=0", *data, *engine]


def train_with_slow_decoding(arguments: list[str]) -> int:
    import torch

    from triga.cli import main as triga

    def sleep(module: torch.nn.Module, given: tuple) -> None:
        if isinstance(module, torch.nn.Embedding) and given[0].shape[-1] == 1:
            time.sleep(DECODE_S)

    torch.nn.modules.module.register_module_forward_pre_hook(sleep)
    return triga(["train", *arguments])


class Workload(NamedTuple):
    settings: Callable[[Path], list[str]]
    slept_s: Callable[[dict], float]
    """The seconds that one step's episodes slept, from its metrics."""


WORKLOADS = {
    "robots": Workload(robots, lambda line: line["env_steps"] * STEP_S),
    "text": Workload(text, lambda line: (line["tokens"] - line["episodes"]) * DECODE_S),
}


def busy_share(workload: Workload, settings: list[str], lag: int, steps: range) -> float:
    """Measure over some steps of a run that would go on, so that neither its start nor its end counts."""
    with tempfile.TemporaryDirectory() as folder:
        run = [f"run.dir={folder}", f"run.max_lag={lag}", "run.steps=10000", "run.eval_every=0", "run.save_every=0"]
        sizes = [f"rollout.groups={ONE_IN}", "rollout.group_size=1", "placement=single"]
        command = [sys.executable, __file__, "--train", *settings, *run, *sizes]
        file, lines = Path(folder, "metrics.jsonl"), []
        with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(HERE), "OMP_NUM_THREADS": "1"}) as job:
            while len(lines) < steps.stop:
                if job.poll() is not None:
                    raise SystemExit("a run failed.")
                time.sleep(0.5)
                lines = file.read_text().split("\n")[:-1] if file.exists() else []
            job.kill()
        events = json.loads(Path(folder, "trace.json").read_text().rpartition("}")[0] + "}]")
    runner = next(event["pid"] for event in events if event["name"] == "collect")
    ends = sorted(event["ts"] + event["dur"] for event in events if (event["pid"], event["name"]) == (runner, "step"))
    slept_s = sum(workload.slept_s(line) for line in map(json.loads, lines) if line["step"] in steps)
    return slept_s / SLOTS / ((ends[steps[-1] - 1] - ends[steps[0] - 2]) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    options = parser.parse_args()
    print(f"| | Busy at lag {LAG} | At lag 0 |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        for name in options.workloads:
            workload, few = WORKLOADS[name], range(2, 18 if name == "robots" else 7)
            measure = partial(busy_share, workload, workload.settings(Path(scratch)))
            lagging, waiting = pool.map(measure, (LAG, 0), (range(LAG, 7 * LAG), few))
            print(f"| {name} | {lagging:.0%} | {waiting:.0%}, so a gain of {lagging / waiting:.1f} |", flush=True)


if __name__ == "__main__":
    raise SystemExit(train_with_slow_decoding(sys.argv[2:]) if sys.argv[1:2] == ["--train"] else main())
