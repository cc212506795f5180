"""Both workloads under seeded mixes of signals, dead pipes, a full disk, errors in users' code and bad values."""

import json
import random
import signal
import time

import pytest

import forked
from common import metrics, same, weights
from forked import Forked, faulty

STEPS = 8
SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGKILL"]
ERRORS, BAD_VALUES = ["raise", "exit"], ["nan", "inf", "nan reward", "spike"]


def command(recipe, folder):
    settings = [faulty(recipe), f"run.steps={STEPS}", "run.save_every=3", "run.eval_every=4", "run.keep_checkpoints=1"]
    return ["train", recipe, *settings, *(["rollout.horizon=6"] if recipe.stem == "robot" else []), f"run.dir={folder}"]


def but_for_retries(folder):
    return [{key: value for key, value in line.items() if "reward_retries" not in key} for line in metrics(folder)]


@pytest.fixture(scope="module")
def unbroken(robot, text, tmp_path_factory):
    folders = {recipe: tmp_path_factory.mktemp("unbroken") for recipe in (robot, text)}
    for recipe, folder in folders.items():
        status, output = forked.run(*command(recipe, folder))
        assert status == 0, output
        assert all(line["grad_norm"] > 0 for line in metrics(folder)[1:])
    return folders


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed < 6 else pytest.mark.long) for seed in range(30)]
)
def test_a_run_finishes_or_says_why_not_and_then_resumes(recipe, seed, unbroken, tmp_path):
    draw = random.Random(f"{recipe.stem} {seed}")
    kinds = draw.sample(["signal", "signal", "dead pipe", "full disk", "error", "bad value"], draw.randint(1, 3))
    calls = 150 if recipe.stem == "robot" else 70
    inside = {draw.randint(1, calls): draw.choice(BAD_VALUES) for _ in range(3) if "bad value" in kinds}
    inside |= {draw.randint(1, calls): draw.choice(ERRORS)} if "error" in kinds else {}
    outside = [
        draw.choice(SIGNALS) if kind == "signal" else kind for kind in kinds if kind not in ("error", "bad value")
    ]
    variables = {"FAULTS": json.dumps(inside), "FAULTS_PACE_S": "0.004", "FAULTS_CHATTY": "1"}

    grace = f"run.stop_grace_s={draw.choice([0, 10])}"
    with Forked(*command(recipe, tmp_path), grace, env=variables) as job:
        job.until_step(draw.randint(1, STEPS - 2))
        for fault in outside:
            time.sleep(draw.uniform(0, 0.04))
            if fault == "dead pipe":
                job.break_pipe()
            elif fault == "full disk":
                job.fill_disk()
            else:
                job.signal(signal.Signals[fault])
        status, output, folder = job.wait(), job.output, job.folder

    story = f"{inside} {outside}\n{output}"
    possible = {0} | {128 + signal.Signals[name] for name in outside if name in SIGNALS}
    possible |= {1} if "error" in kinds or "full disk" in kinds else set()
    assert status in possible | ({-signal.SIGKILL} if "SIGKILL" in outside else set()), story
    logged = max((line["step"] for line in folder.metrics()), default=0)
    if status == 0:
        assert folder.latest() == logged == STEPS, story
    elif "SIGKILL" not in outside:
        assert not list(folder.checkpoints.glob(".*")), story
        assert "full disk" in kinds or (folder.latest() or 0) == logged, story
        if "dead pipe" not in kinds:
            causes = ("Stopped by SIG", "Interrupted by SIG", "error: ", "own fault")
            assert any(cause in output for cause in causes), story
            assert "Traceback" not in output or "ZeroDivisionError" in output, story

    status, output = forked.run(*command(recipe, tmp_path))
    assert status == 0, story + output
    assert [line["step"] for line in metrics(tmp_path)] == list(range(STEPS + 1)) or "full disk" in kinds, story
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path, STEPS).values()), story
    if "bad value" not in kinds:
        assert same(weights(tmp_path, STEPS), weights(unbroken[recipe], STEPS)), story
        assert "full disk" in kinds or but_for_retries(tmp_path) == but_for_retries(unbroken[recipe]), story
