"""Every role, killed and stopped in mid-run: bash tests/run.sh long"""

import json
import os
import signal

import psutil
import pytest

from common import metrics, train
from forked import FAULTY
from jobs import Job, close, run
from triga.training import store

pytestmark = pytest.mark.long

SETTINGS = [
    "run.save_every=4",
    "run.eval_every=0",
    "rollout.horizon=4",
    "rollout.groups=8",
    "optim.eps=1e-4",
    "env.processes=1",
]
APART = ["placement.trainer=cpu:2", "run.silence_s=4"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["SIGKILL", "SIGSTOP"])
def test_the_run_completes_as_if_nothing_had_happened(robot, number, tmp_path):
    victims = ["trainer 0", "trainer 1", "engine 0", "env 0"]
    settings = [robot, *SETTINGS, "run.steps=70"]
    with Job(tmp_path / "run", *settings, *APART, "run.max_restarts=4", "env.timeout_s=3") as job:
        for count, victim in enumerate(victims, 1):
            job.until(lambda: job.output.count("Training in") == count)  # noqa: B023
            job.until_step(10 * count + 1)
            harmed = psutil.Process(job.pid(victim))
            harmed.send_signal(number)
            job.until(lambda: job.output.count("Training in") > count)  # noqa: B023
            assert harmed not in job.alive()
        job.until_step(51)
        psutil.Process(job.pid("env 0")).children()[0].send_signal(number)
        output = job.ends(0)
    assert output.count("Training in") == 5  # a simulator is replaced without restarting the run
    about_saving = ("the steps since the last checkpoint could not be saved", "the results after step")
    causes = [warning for warning in output.split("warning: ")[1:] if not warning.startswith(about_saving)]
    expected = [f"{victim} {'died' if number == signal.SIGKILL else 'has not answered'}" for victim in victims]
    expected.append("simulator process")
    assert len(causes) == len(expected) and all(map(str.startswith, causes, expected)), output
    assert metrics(tmp_path / "run") == close(train(tmp_path / "one", *settings), 1e-2)


def test_once_the_restarts_are_spent_the_error_names_the_worker(robot, tmp_path):
    with Job(tmp_path, robot, *SETTINGS, *APART, "run.steps=100000", "run.save_every=0", "run.max_restarts=1") as job:
        for count, number in enumerate((signal.SIGSEGV, signal.SIGSTOP), 1):
            job.until(lambda: job.output.count("Training in") == count)  # noqa: B023
            job.until_step(5 * count + len(job.folder.metrics()))
            os.kill(job.pid("trainer 1"), number)
        warning, error = job.ends(1).split("error: trainer 1 has not answered")
    assert "trainer 1 died" in warning and "trainer_1.log" in warning and "Segmentation fault" in job.log("trainer 1")
    assert "restarts are spent" in error and all(name in error for name in ("trainer 0", "engine 0", "env 0"))


@pytest.mark.parametrize("victim", ["engine 0", "env 0"])
def test_when_another_role_dies_the_trainers_save_the_finished_steps(robot, victim, tmp_path):
    with Job(tmp_path, robot, *SETTINGS, *APART, "run.steps=100000", "run.save_every=0", "run.max_restarts=0") as job:
        job.until_step(3)
        os.kill(job.pid(victim), signal.SIGKILL)
        output = job.ends(1)
    assert job.folder.latest() == metrics(tmp_path)[-1]["step"] >= 3 and f"error: {victim} died" in output


def test_two_ranks_skip_the_same_update_and_save_when_a_loss_raises(robot, tmp_path):
    variables = {"FAULTS": json.dumps({"3": "nan", "6": "raise"}), "FAULTS_IN": "loss"}
    settings = [f"algorithm.loss={FAULTY}:loss", "run.steps=9", "run.save_every=0"]
    with Job(tmp_path, robot, *SETTINGS, *APART, *settings, env=variables) as job:
        job.ends(1)
    assert [line.get("skipped_updates", 0) for line in metrics(tmp_path)] == [0, 1, 0, 0]
    saved = job.folder.checkpoint(4)
    assert all(part.isfinite().all() for parts in store.load(saved, "policy").values() for part in parts)


@pytest.mark.parametrize("moment", ["On Ray", "step 3/"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_command(robot, moment, number, tmp_path):
    with Job(tmp_path, robot, *SETTINGS, "placement=disaggregated", "run.steps=100000") as job:
        job.until(lambda: moment in job.output and (tmp_path / "logs/env_0.log").exists())
        job.seen.update(psutil.Process(job.process.pid).children(recursive=True))
        os.killpg(job.process.pid, number)
        if number == signal.SIGKILL:
            psutil.wait_procs(job.seen, timeout=5)
        assert "Traceback" not in job.ends(-number if number == signal.SIGKILL else 128 + number)
    assert len(job.seen) > 5


def test_a_fault_in_the_code_is_not_retried_and_shows_its_own_traceback_once(robot, tmp_path):
    output = run(tmp_path / "run", robot, *APART, "env.chunk=0", status=1)
    assert output.count("Traceback") == 1 and "Restart" not in output and "ray.exceptions" not in output
