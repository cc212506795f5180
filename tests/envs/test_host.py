"""Simulator processes: what passes between them and their parent, and what happens when they fail."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from collectors import assert_same, collector, with_seeds
from common import ROOT, metrics, train, triga
from driving import hosted, same
from jobs import Job
from toy import Fails, Spawns, Unrepeatable, Walk
from triga import RunError, UserError
from triga.batch import Batch
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import training_episodes
from triga_envs import End, Packed, machine
from triga_envs.host.channel import Channel, unnamed_file
from triga_envs.host.child import ProcessOptions, interpreter
from triga_envs.host.rules import Rules

QUICK = ProcessOptions(timeout_s=2)


@given(st.lists(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)), max_size=4))
def test_arrays_cross_the_channel_unchanged(values):
    sender = Channel(unnamed_file())
    receiver = Channel(os.dup(sender.descriptor))
    message = [*values, *(value.T for value in values), Packed(np.arange(300_000)[::-2], "text")]
    received = receiver.read(sender.write(message))
    sender.write([np.zeros(200_000)])
    assert same(received, message) and [a.dtype for a in received[:-1]] == [a.dtype for a in message[:-1]]
    sender.close(), receiver.close()


def collect(driver, mode):
    """Batches in which episodes outlast a simulator's failure at their third step."""
    worker = collector(driver.env, 4)
    schedule = partial(training_episodes, driver.env.spec, 0, 2)
    if mode == "horizon":
        return Batch.concat([driver.run(worker.advance(schedule, turns, 1.0)) for turns in (1, 4, 3)])
    return driver.run(worker.run(schedule(torch.arange(6)), Acting(None if mode == "expert" else 1.0)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "mode"),
    [
        ("SIGKILL", "episodes"),
        ("SIGKILL", "horizon"),
        ("SIGSTOP", "episodes"),
        ("SIGSEGV", "horizon"),
        ("hang", "horizon"),
        ("raise", "expert"),
    ],
)
def test_a_failed_simulator_is_replaced_and_changes_nothing(how, mode, tmp_path, caplog):
    batches, armed = [], tmp_path / "armed"
    for failures in (0, 1):
        with hosted(partial(Fails, how, armed), Rules(1), 4, 2, QUICK) as driver:
            before = set(driver.env.pids)
            if failures:
                armed.touch()
            batches.append(collect(driver, mode))
            replaced = before - set(driver.env.pids)
            assert driver.env.restarts == len(replaced) == failures and not any(map(psutil.pid_exists, replaced))
    assert_same(*batches)
    assert len(caplog.records) == 1 and "Restarting it" in caplog.text and "Traceback" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["episodes", "horizon"])
def test_episodes_that_cannot_be_replayed_start_again(mode, tmp_path):
    (tmp_path / "armed").touch()
    with hosted(partial(Unrepeatable, "exit", tmp_path / "armed"), Rules(1), 4, 2) as driver:
        batch = collect(driver, mode)
        assert driver.env.restarts == 1
    pids, steps = batch.inputs["state"].T
    parts = batch.episodes.num_decisions.tolist()
    assert all(len(part.unique()) == 1 for part in pids.split(parts))  # none was spliced from two processes
    assert all((part.diff() == 1).all() for part in steps.split(parts))
    assert End.LOST not in batch.episodes.end.tolist()
    if mode == "episodes":
        assert batch.episodes.number.tolist() == list(range(6)) and batch.episodes.length.tolist() == parts
    else:
        assert sum(parts) >= 4 * 8 and set(batch.episodes.number.tolist()) >= set(range(4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "how", "cause"),
    [
        (Fails, "raise", "ZeroDivisionError: the simulator's own fault"),
        (Fails, "SIGSEGV", "Segmentation fault"),
        (Fails, "hang", "made no progress for 1 s"),
        (Unrepeatable, "raise", "ZeroDivisionError"),
    ],
)
def test_a_task_that_always_fails_ends_the_run_with_its_own_traceback(kind, how, cause):
    with (
        hosted(partial(kind, how), Rules(1), 2, 1, ProcessOptions(timeout_s=1)) as driver,
        pytest.raises(RunError) as error,
    ):
        driver.run(collector(driver.env, 2).run(with_seeds(1, 3), Acting(0.0)))
    assert type(error.value) is RunError  # not a Fault, which would restart the run
    assert all(
        text in str(error.value) for text in ("4 times in a row on walk with seed 1", cause, "toy.py", "in fail")
    )


@pytest.mark.slow
def test_failures_do_not_add_up_while_an_episode_gets_further():
    with hosted(partial(Walk, 99), Rules(1)) as driver:
        driver.reset({0: (0, 1)})
        for _ in range(5):
            os.kill(driver.env.pids[0], signal.SIGKILL)
            assert driver.step({0: [[1, 1]]})[0]["end"] == End.OPEN
        assert driver.env.restarts == 5


def test_the_deadline_is_for_each_step_and_not_for_the_call():
    with hosted(partial(Fails, "dawdle"), Rules(3), 4, 1, ProcessOptions(timeout_s=1)) as driver:
        driver.reset(dict.fromkeys(range(4), (0, 1)))
        driver.step(dict.fromkeys(range(4), [[1, 1]] * 3))
        assert driver.env.restarts == 0


@pytest.mark.long
def test_a_run_survives_signals_to_a_real_simulator(tmp_path):
    settings = ["metaworld_ppo_mlp", "env.num_envs=4", "rollout.horizon=35", "run.steps=8", "run.eval_every=0"]
    with Job(tmp_path / "harmed", *settings, "env.processes=2", "env.timeout_s=4") as job:
        for step, number in ((1, signal.SIGKILL), (4, signal.SIGSTOP)):
            job.until_step(step)
            psutil.Process(job.process.pid).children()[-1].send_signal(number)
        output = job.ends(0)
    assert output.count("Restarting it") == 2 and output.count("Training in") == 1
    assert sum(line.get("perf/simulator_restarts", 0) for line in job.folder.metrics()) == 2
    assert metrics(tmp_path / "harmed") == train(tmp_path / "whole", *settings)


@pytest.fixture(scope="module")
def other_venv(tmp_path_factory):
    """Python 3.10, NumPy 1 and an old Gymnasium."""
    folder = tmp_path_factory.mktemp("venv")
    run, uv = partial(subprocess.run, check=True), machine.uv()
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv").glob("versions/3.10*/bin/python")
    run([uv, "venv", "--quiet", "--python", next(pyenv, "3.10"), folder], cwd=folder)
    run([uv, "pip", "install", "--quiet", "--python", folder, "numpy<1.25", "gymnasium==0.29.1"], cwd=folder)
    return folder


@pytest.mark.slow
def test_a_simulator_in_another_venv_is_trained_on(other_venv, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import importlib.util, sys\n"
        "assert sys.version_info[:2] == (3, 10) and not any(map(importlib.util.find_spec, ('torch', 'triga', 'PIL')))\n"
        + (ROOT / "examples/own_env.py").read_text()
    )
    settings = [f"env.id={tmp_path}/mine.py:Reach", f"env.python={other_venv}", "env.kwargs.tolerance=0.1"]
    lines = train(tmp_path / "run", "gymnasium_ppo_mlp", *settings, "run.steps=10", "eval.episodes=20")
    assert lines[0]["eval/return"] < -30 and lines[-1]["eval/return"] > -20
    assert json.loads((tmp_path / "run/eval/step_10.json").read_text())["simulator"] == {"gymnasium": "0.29.1"}
    assert len(list(tmp_path.glob("run/episodes/step_10/*.mp4"))) == 2


def test_a_venv_that_cannot_hold_the_simulator_is_named(other_venv, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    for path, hint in ((tmp_path / "none", "cannot be run"), ("/bin/true", "not Python"), (tmp_path / "bare", "NumPy")):
        with pytest.raises(UserError, match=hint):
            interpreter(str(path))
    result = triga("doctor", "metaworld", "gymnasium", "--python", other_venv, check=True)
    assert f"--python {other_venv}/bin/python metaworld" in result.stdout and "gymnasium 0.29.1" in result.stdout


def test_closing_ends_the_processes_that_a_simulator_started(tmp_path):
    with hosted(partial(Spawns, tmp_path / "closed"), Rules()) as driver:
        (helper,) = psutil.Process(driver.env.pids[0]).children()
    assert (tmp_path / "closed").exists()
    psutil.wait_procs([helper], timeout=1)
    assert not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE
