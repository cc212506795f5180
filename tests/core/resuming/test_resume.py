import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from common import metrics, same, train, triga, weights
from triga import RunError, UserError
from triga.results.folder import RunFolder
from triga.runner import checkpoint

VARIANTS = {
    "whole episodes": ["algorithm=grpo", "optim.epochs=2", "optim.minibatch_decisions=3"],
    "open episodes": ["algorithm=ppo", "rollout.horizon=4", "run.eval_every=3", "optim.critic_only_steps=1"],
    "resampling and decay": ["algorithm=dapo", "optim.decay=cosine", "optim.warmup_steps=2"],
    "a warmed-up reference": ["algorithm.kl_coef=0.1", "warmup.episodes=3", "warmup.lr=1e-2"],
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_run_resumed_from_any_step_equals_an_unbroken_one(recipe, variant, tmp_path):
    """Five steps of two groups pass over the text workload's five problems twice."""
    settings = ["run.steps=5", *VARIANTS[variant]]
    unbroken = train(tmp_path / "unbroken", recipe, *settings)
    for stop in range(5):
        folder = shutil.copytree(tmp_path / "unbroken", tmp_path / f"{stop}")
        for later in range(stop + 1, 6):
            shutil.rmtree(folder / f"checkpoints/step_{later}")
        kept = (folder / "metrics.jsonl").read_text().splitlines()[: stop + 1]
        with (folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 6, "rew')
        assert train(folder, recipe, *settings) == unbroken
        assert same(weights(folder, 5), weights(tmp_path / "unbroken", 5))
        assert stop == 0 or (folder / "metrics.jsonl").read_text().splitlines()[: stop + 1] == kept


def test_steps_can_be_raised_and_a_finished_run_is_left_alone(recipe, tmp_path):
    train(tmp_path / "unbroken", recipe, "run.steps=3")
    train(tmp_path / "raised", recipe, "run.steps=2")
    train(tmp_path / "raised", recipe, "run.steps=3")
    assert same(weights(tmp_path / "raised", 3), weights(tmp_path / "unbroken", 3))
    finished = (tmp_path / "raised/metrics.jsonl").read_text()
    train(tmp_path / "raised", recipe, "run.steps=3")
    with pytest.raises(UserError, match="already at step 3"):
        train(tmp_path / "raised", recipe, "run.steps=1")
    assert (tmp_path / "raised/metrics.jsonl").read_text() == finished


def test_a_save_that_does_not_finish_leaves_the_previous_checkpoint(robot, tmp_path, monkeypatch):
    unbroken = train(tmp_path / "unbroken", robot, "run.steps=3", "run.keep_checkpoints=1")
    save = checkpoint.save

    async def die_at_two(runtime, folder, position):
        await save(runtime, folder, position)
        if position.step == 2:
            raise RuntimeError("cut short")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="cut short"):
        patch.setattr(checkpoint, "save", die_at_two)
        train(tmp_path / "run", robot, "run.steps=3", "run.keep_checkpoints=1")
    assert RunFolder(tmp_path / "run").latest() == 1
    assert train(tmp_path / "run", robot, "run.steps=3", "run.keep_checkpoints=1") == unbroken
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_3"]


def test_a_different_run_is_refused_the_folder(robot, text, tmp_path):
    before = train(tmp_path, robot)
    with pytest.raises(UserError, match="a different run"):
        train(tmp_path, text)
    with RunFolder(tmp_path).claim(), pytest.raises(UserError, match="another process"):
        train(tmp_path, robot)
    assert metrics(tmp_path) == before


def test_files_that_are_not_a_run_are_not_overwritten(robot, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a Triga run"):
        train(tmp_path, robot)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_damaged_or_newer_checkpoint_is_named(robot, tmp_path):
    train(tmp_path, robot)
    (tmp_path / "checkpoints/step_2/policy.safetensors").write_bytes(b"cut short")
    with pytest.raises(RunError, match="step_2 is damaged"):
        train(tmp_path, robot, "run.steps=3")
    (tmp_path / "checkpoints/step_2/state.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        train(tmp_path, robot, "run.steps=3")


def signal_after(step, number, folder, *arguments):
    """Start `triga train`, and signal it once it has logged a step. Returns its exit status."""
    command = [sys.executable, "-m", "triga", "train", *map(str, arguments), f"run.dir={folder}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not any(line["step"] >= step for line in RunFolder(folder).metrics()):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.005)
        finally:
            os.kill(process.pid, number)
        process.communicate(timeout=60)  # simulators hold stderr too, so this returns only once they have gone
        return process.returncode


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["text", "state", pytest.param("pixels", marks=pytest.mark.long)])
def test_sigkill_and_the_same_command(workload, text, tmp_path):
    steps, arguments = {
        "text": (40, [text, "policy.lora_rank=2"]),
        "state": (8, ["maniskill_ppo_mlp", "env.num_envs=2", "rollout.horizon=70", "eval.episodes=2", "eval.record=0"]),
        "pixels": (8, ["maniskill_ppo_smallvla", "smoke=true", "eval.record=0"]),
    }[workload]
    arguments += [f"run.steps={steps}", "run.save_every=2"]
    unbroken = train(tmp_path / "unbroken", *arguments)
    assert signal_after(3, signal.SIGKILL, tmp_path / "run", *arguments) == -signal.SIGKILL
    saved = RunFolder(tmp_path / "run").latest()
    assert 2 <= saved < steps and not same(weights(tmp_path / "run", saved), weights(tmp_path / "unbroken", steps))
    resumed = triga("train", *arguments, f"run.dir={tmp_path / 'run'}")
    assert resumed.returncode == 0 and f"from step {saved}" in resumed.stderr
    assert metrics(tmp_path / "run") == unbroken
    assert same(weights(tmp_path / "run", steps), weights(tmp_path / "unbroken", steps))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_sigterm_and_ctrl_c_save_first(number, text, tmp_path):
    assert signal_after(1, number, tmp_path, text, "run.steps=100000", "run.save_every=0") == 128 + number
    assert RunFolder(tmp_path).latest() == metrics(tmp_path)[-1]["step"]
