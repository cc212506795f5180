"""Triga's side of each comparison. All but `generation` are plain `triga train` runs, read from their own folders."""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import synthetic
import work
from work import Trial

from triga import builders
from triga.results.folder import RunFolder

HERE = Path(__file__).parent
SYNTHETIC = str(HERE / "synthetic.yaml")
DRIVER_BYTES: list[int] = []
PUSHING = ["env.train_max_steps=null", "env.early_end=never", "optim.decay=constant", "run.eval_every=0"]


def train(trial: Trial, recipe: str, *settings: str, until: Callable[[dict], bool] = lambda line: False) -> RunFolder:
    folder = RunFolder(Path(tempfile.mkdtemp(dir=trial.data)))
    settings = (*settings, f"run.dir={folder.path}", f"run.seed={trial.seed}", "run.save_every=0")
    settings += () if any(setting.startswith("placement") for setting in settings) else ("placement=single",)
    with subprocess.Popen([sys.executable, "-m", "synthetic", "train", recipe, *settings], cwd=HERE) as job:
        while job.poll() is None and not any(map(until, folder.metrics())):
            with suppress(psutil.NoSuchProcess):
                DRIVER_BYTES.append(psutil.Process(job.pid).memory_info().rss)
            time.sleep(0.5)
        if job.poll():
            raise SystemExit(job.returncode)
        job.kill()
    return folder


def step_seconds(folder: RunFolder) -> float:
    """The mean time from one step's end to the next one's. That leaves out the first step, and takes in the logging."""
    events = json.loads(folder.trace_file.read_text())
    runner = next(event["pid"] for event in events if event["name"] == "collect")
    ends = sorted(event["ts"] + event["dur"] for event in events if (event["pid"], event["name"]) == (runner, "step"))
    return (ends[-1] - ends[0]) / 1e6 / (len(ends) - 1)


def seconds_to(target: float, trial: Trial, recipe: str, *settings: str) -> float:
    """Of training, until an evaluation reaches the target."""
    total = 0.0
    for line in train(
        trial, recipe, *settings, "eval.record=0", until=lambda line: _held_out(line) >= target
    ).metrics():
        total += line.get("time/step", 0)
        if _held_out(line) >= target:
            return total
    return math.inf


def _held_out(line: dict) -> float:
    return line.get("eval/success", 0)


def _gsm8k(trial: Trial) -> RunFolder:
    sizes = [
        f"rollout.groups={work.GROUPS}",
        f"rollout.max_new_tokens={work.NEW_TOKENS}",
        f"run.steps={work.GRPO_STEPS}",
    ]
    data = [
        f"data.train={trial.data / 'gsm8k.jsonl'}",
        "data.instruction=''",
        "rollout.shuffle=false",
        "run.eval_every=0",
    ]
    reward = [f"reward.function={HERE / 'work.py'}:reward", "reward.processes=0"]
    memory = ["trainer.gradient_checkpointing=false", "trainer.microbatch_tokens=1600", "optim.weight_decay=0"]
    folder = train(trial, "math_grpo", f"policy.path={work.MODEL}", *sizes, *data, *reward, *memory)
    assert not any(line["flat_groups"] for line in folder.metrics())
    return folder


def grpo_step(trial: Trial) -> float:
    return step_seconds(_gsm8k(trial))


def generation(trial: Trial) -> float:
    """Through the whole collector, with tokenising and grading."""
    _, *lines = _gsm8k(trial).metrics()
    return sum(line["tokens"] for line in lines) / sum(line["time/collect"] for line in lines)


def arithmetic(trial: Trial) -> float:
    settings = [f"run.eval_every={work.ARITHMETIC_EVERY}", "run.steps=150"]
    return seconds_to(work.ARITHMETIC_TARGET, trial, "arithmetic_grpo_smollm", *settings)


def ppo_rate(trial: Trial) -> float:
    sizes = [f"env.num_envs={work.ENVS}", f"rollout.horizon={work.HORIZON}", f"policy.width={work.WIDTH}"]
    sizes += [
        f"optim.epochs={work.EPOCHS}",
        f"optim.minibatch_decisions={work.MINIBATCH}",
        f"run.steps={work.PPO_STEPS}",
    ]
    return work.ENVS * work.HORIZON / step_seconds(train(trial, "maniskill_ppo_mlp", *PUSHING, *sizes))


def push_cube(trial: Trial) -> float:
    settings = [f"run.eval_every={work.PUSH_EVERY // 1000}", f"eval.episodes={work.PUSH_EPISODES}", "run.steps=400"]
    return seconds_to(work.PUSH_TARGET, trial, "maniskill_ppo_mlp", *settings)


def collection(trial: Trial) -> float:
    sizes = [f"env.num_envs={work.COLLECTING_ENVS}", f"rollout.horizon={work.EPISODE}", "optim.epochs=1", "optim.lr=0"]
    _, *lines = train(trial, "maniskill_ppo_mlp", *PUSHING, *sizes, "run.steps=4").metrics()
    return sum(line["env_steps"] for line in lines) / sum(line["time/collect"] for line in lines)


def report_share(trial: Trial) -> float:
    """The percentage of a run of 10,000 very short steps that goes into its report and its advice."""
    sizes = ["env.num_envs=2", "rollout.horizon=8", "optim.epochs=1", "eval.episodes=2", "eval.record=0"]
    folder = train(trial, "gymnasium_ppo_mlp", *sizes, "run.steps=10000", "run.eval_every=1000")
    spans = [event for event in json.loads(folder.trace_file.read_text()) if event["ph"] == "X"]
    whole = max(span["ts"] + span["dur"] for span in spans) - min(span["ts"] for span in spans)
    return 100 * sum(span["dur"] for span in spans if span["name"] == "report") / whole


def vla_step(cache_gb: float, trial: Trial) -> float:
    policy = ["policy=pi0", f"policy.path={synthetic.write_pi0(trial.data / 'pi0')}", "policy.statistics=unit"]
    sizes = ["env.image_size=224", "env.steps=4", "rollout.groups=2", "optim.epochs=4", "optim.minibatch_decisions=4"]
    return step_seconds(train(trial, SYNTHETIC, *policy, *sizes, f"trainer.frozen_cache_gb={cache_gb}", "run.steps=3"))


ACT_S, STEP_S, SCORE_S, TURNS, STEPS = 0.1, 0.1, 1.5, 5, 8
SEATS = {3: (1, 1), 16: (7, 2)}
"""By the number of workers: collectors, each with an env worker and an engine; and trainer ranks."""


def scheduled(workers: int, lag: int, trial: Trial) -> float:
    collectors, trainers = SEATS[workers]
    places = [
        f"placement.{role}=cpu:{n}" for role, n in (("env", collectors), ("engine", collectors), ("trainer", trainers))
    ]
    times = [f"policy.act_s={ACT_S}", f"env.step_s={STEP_S}", f"policy.score_s={SCORE_S}", f"env.steps={TURNS}"]
    sizes = [f"rollout.groups={collectors}", "rollout.group_size=2", f"run.steps={STEPS}", f"run.max_lag={lag}"]
    return step_seconds(train(trial, SYNTHETIC, *places, *times, *sizes))


def ideal(workers: int, lag: int, trial: Trial) -> float:
    """The same sleeps with nothing between them. Batches train in order, and each may start `lag` versions early."""
    collectors, _ = SEATS[workers]
    free, published = [0.0] * collectors, [0.0]
    for batch in range(STEPS):
        for collector in range(collectors):
            task = (batch * collectors + collector) % synthetic.TASKS
            free[collector] = max(free[collector], published[max(0, batch - lag)]) + TURNS * (
                ACT_S + STEP_S * (1 + task)
            )
        published.append(max(*free, published[-1]) + SCORE_S)
    return (published[-1] - published[1]) / (STEPS - 1)


def more_envs(times: int, trial: Trial) -> float:
    sizes = [f"env.num_envs={1000 * times}", "rollout.horizon=20", "optim.minibatch_decisions=5000", "run.steps=6"]
    return step_seconds(train(trial, SYNTHETIC, *sizes))


def larger_batch(times: int, trial: Trial) -> float:
    sizes = ["env.num_envs=64", f"rollout.groups={640 * times}", "optim.minibatch_decisions=256", "run.steps=6"]
    return step_seconds(train(trial, SYNTHETIC, *sizes))


def larger_data(times: int, trial: Trial) -> float:
    """Reading, checking and tokenising it, as a run does at its start."""
    from triga.config import recipes

    rows, file = trial.rows("gsm8k"), trial.data / "large.jsonl"
    with file.open("w") as opened:
        for number in range(5000 * times):
            question = f"{number}. {rows[number % len(rows)]['messages'][0]['content']}"
            print(json.dumps({"question": question, "answer": number}), file=opened)
    peeks = []
    for data in (trial.data / "gsm8k.jsonl", file):  # the first only imports
        config = recipes.load("math_grpo", [f"policy.path={work.MODEL}", f"data.train={data}", "run.eval_every=0"])
        started = time.perf_counter()
        builders.env(config).read_spec()
        peeks.append(time.perf_counter() - started)
    return peeks[-1]


def driver_memory(times: int, trial: Trial) -> float:
    """In GB, on Ray, with 96 MB of frames a step or ten times that."""
    sizes = ["env.image_size=224", "env.num_envs=16", f"rollout.groups={64 * times}", "run.steps=3"]
    train(trial, SYNTHETIC, *sizes, "optim.minibatch_decisions=64", "placement=hybrid")
    return max(DRIVER_BYTES) / 1e9


def command(*arguments: str) -> Callable[[Trial], float]:
    def seconds(trial: Trial) -> float:
        started = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("triga"), *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    return seconds


MEASURES = {f.__name__: f for f in (grpo_step, generation, arithmetic, ppo_rate, push_cube, collection, report_share)}
MEASURES |= {"vla_kept": partial(vla_step, 8), "vla_recomputed": partial(vla_step, 0)}
MEASURES |= {f"{f.__name__}_{n}_{lag}": partial(f, n, lag) for f in (scheduled, ideal) for n in SEATS for lag in (0, 1)}
MEASURES |= {
    f"{f.__name__}_{n}": partial(f, n) for f in (more_envs, larger_batch, larger_data, driver_memory) for n in (1, 10)
}
MEASURES |= {"help": command("--help"), "plan": command("plan", "libero_ppo_pi0", "cluster.gpus_per_node=8")}

if __name__ == "__main__":
    work.answer(MEASURES)
