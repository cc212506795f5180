"""Whole runs on real Ray, against the same runs in one process."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from common import metrics, trace, train
from jobs import EAVESDROPPED, Job, close, pytorch_job, ray_cluster, run

# In a network namespace of its own, where a proxy and the kernel's counters note any attempt to reach out.


@pytest.mark.slow
def test_a_run_on_its_own_ray_calls_nobody_and_resumes_on_any_ranks(robot, tmp_path):
    if subprocess.run(["sh", "-c", "unshare --map-root-user --net true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this system gives no network namespaces")
    settings = [robot, "rollout.horizon=4", "optim.minibatch_decisions=4", "optim.eps=1e-4", "run.eval_every=2"]
    expected = train(tmp_path / "one", *settings, "run.steps=6")
    folder, private = tmp_path / "ray", ["unshare", "--map-root-user", "--net", sys.executable, "-c", EAVESDROPPED]
    run(folder, *settings, "placement.trainer=cpu:2", "env.shards=2", prefix=private)
    run(folder, *settings, "run.steps=4", "placement.trainer=cpu:3", "placement.engine=cpu:2")
    alone = ["placement.trainer=null", "placement.engine=null", "env.shards=null"]
    assert train(folder, *settings, *alone, "run.steps=6") == close(expected)
    assert len(list(folder.glob("checkpoints/step_4/policy.*-of-3.safetensors"))) == 3
    assert {path.name for path in folder.glob("logs/*_*")} == {
        f"{role}_{rank}.log" for role, count in (("trainer", 3), ("engine", 2), ("env", 2)) for rank in range(count)
    }


@pytest.mark.long
def test_workers_that_sleep_in_turn_give_the_one_process_run(text, tmp_path):
    settings = [text, "algorithm.kl_coef=0.1", "warmup.episodes=3", "data.max_prompt_tokens=15", "optim.eps=1e-4"]
    settings += ["run.allow=[partial_eval]"]
    expected = train(tmp_path / "one", *settings)
    apart = ["placement.trainer=cpu:2", "placement.take_turns=true", "trainer.bucket_mb=0.01", "env.shards=2"]
    output = run(tmp_path / "ray", *settings, *apart)
    assert metrics(tmp_path / "ray") == close(expected) and expected[-1]["grad_norm"] > 0
    assert output.count("warning: data.train: 1 of 5 prompts") == 1
    spans = trace(tmp_path / "ray")
    for worker in ("trainer 0", "trainer 1", "engine 0"):
        assert sum(span["name"] == "sleep" for span in spans[worker]) >= 2


@pytest.mark.long
def test_dead_and_stopped_workers_are_replaced_and_ctrl_c_leaves_nothing(robot, tmp_path):
    """One fault of each kind. test_faults.py has them all."""
    settings = ["placement=disaggregated", "run.steps=100000", "run.save_every=3", "run.silence_s=4", "run.max_lag=1"]
    with Job(tmp_path, robot, *settings, "run.eval_every=0") as job:
        job.until_step(4)
        os.kill(job.pid("trainer 0"), signal.SIGKILL)
        job.until(lambda: job.output.count("Training in") == 2)
        job.until_step(job.folder.latest() + 5)
        os.kill(job.pid("engine 0"), signal.SIGSTOP)
        job.until(lambda: job.output.count("Training in") == 3)
        job.until_step(job.folder.latest() + 5)
        os.killpg(job.process.pid, signal.SIGINT)
        output = job.ends(130)
    assert "trainer 0 died" in output and "engine 0 has not answered" in output and "Traceback" not in output
    assert "raylet" not in output and output.count(": pid") == 1
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines] == list(range(1, job.folder.latest() + 1))
    assert {line["lag"] for line in lines} == {0, 1}


@pytest.mark.slow
def test_two_nodes_of_a_job_finish_together_though_one_is_late(robot, tmp_path):
    first, second = pytorch_job(2)
    with Job(tmp_path / "job", robot, "optim.eps=1e-4", env=first) as leader:
        leader.until(lambda: "Waiting for node 1 of 2" in leader.output)
        with Job(tmp_path / "job", robot, "optim.eps=1e-4", env=second) as follower:
            follower.until(lambda: leader.folder.metrics())
            leader.ends(0)
            follower.ends(0)
    assert re.search(r"node 1 \(.*, 127\.0\.0\.3\)", leader.log("trainer 1")) and not list(tmp_path.glob("job/.*"))
    assert metrics(tmp_path / "job") == close(train(tmp_path / "one", robot, "optim.eps=1e-4"))
    with Job(tmp_path / "job", robot, "optim.eps=1e-4", env=first) as leader:  # again, with nothing left to do
        run(tmp_path / "job", robot, "optim.eps=1e-4", env=second)
        leader.ends(0)


@pytest.mark.long
def test_a_node_that_never_joins_is_named_on_the_others(robot, tmp_path):
    first, second, _ = pytorch_job(3)
    with Job(tmp_path, robot, env=second) as follower:
        follower.until(lambda: "Waiting for node 0" in follower.output)
        assert "node 2 of 3 did not join" in run(tmp_path, robot, "cluster.wait_s=3", env=first, status=1)
        assert "on node 0: node 2 of 3 did not join" in follower.ends(1)
    assert "node 0 at 127.0.0.1" in run(tmp_path, robot, "cluster.wait_s=0.1", env=second, status=1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("victim", "harm", "status", "message"),
    [
        (0, signal.SIGKILL, 1, "on node 0: it went away without a word"),
        (0, signal.SIGSTOP, 1, "on node 0: it went away without a word"),
        (1, signal.SIGKILL, 2, "node 1 went away before it had joined"),
    ],
)
def test_a_node_that_dies_or_freezes_while_they_meet_is_named(robot, tmp_path, victim, harm, status, message):
    impatient = (
        "import runpy, sys; from triga.cluster import multinode; multinode._SILENCE_S = multinode._FAREWELL_S = 3"
    )
    prefix = [sys.executable, "-c", f"{impatient}; del sys.argv[1:3]; runpy.run_module('walk', run_name='__main__')"]
    first, second, _ = pytorch_job(3)
    with (
        Job(tmp_path, robot, env=first, prefix=prefix) as leader,
        Job(tmp_path, robot, env=second, prefix=prefix) as other,
    ):
        leader.until(lambda: "Waiting for node" in leader.output)
        connections = psutil.Process(other.process.pid).net_connections
        other.until(lambda: any(each.status == psutil.CONN_ESTABLISHED for each in connections()))
        time.sleep(2)  # for its first heartbeats
        jobs = [leader, other]
        jobs.pop(victim).process.send_signal(harm)
        assert message in jobs[0].ends(status)


@pytest.fixture(scope="module")
def declared():
    with ray_cluster(nodes=2, gpus=8) as (env, _):
        yield env


@pytest.mark.slow
def test_roles_that_share_declared_gpus_on_an_existing_cluster(robot, declared, tmp_path):
    """Engine 0 shares the trainer's GPU, and engine 1 is on the other node."""
    settings = [robot, "optim.eps=1e-4", "trainer.bucket_mb=0.001"]
    with Job(
        tmp_path / "ray", *settings, "placement.trainer=7", "placement.engine='7,9'", "placement.env=cpu", env=declared
    ) as job:
        assert "Its workers compute on the CPU" in job.ends(0)
    assert re.search(r"node 0 .*GPU 7", job.log("trainer 0")) and re.search(r"node 1 .*GPU 1", job.log("engine 1"))
    assert metrics(tmp_path / "ray") == close(train(tmp_path / "one", *settings))
    assert "sleep" in {span["name"] for span in trace(tmp_path / "ray")["trainer 0"]}


@pytest.mark.long
def test_auto_runs_a_trial_that_leaves_no_mark_and_resumes_without_one(robot, declared, tmp_path):
    settings = [robot, "optim.eps=1e-4", "placement=auto", "cluster.nodes=1", "cluster.gpus_per_node=2"]
    said = run(tmp_path / "ray", *settings, env=declared)
    assert "timing a trial" in said and "The fastest of 2 placements" in said
    assert metrics(tmp_path / "ray") == close(train(tmp_path / "one", *settings[:2]))
    said = run(tmp_path / "ray", *settings, "run.steps=5", env=declared)
    assert "timing a trial" not in said and "The best is" in said and "from step" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "hint"), [("127.0.0.1:9", "nothing answers"), ("http://127.0.0.1:9", "ray job submit")]
)
def test_a_cluster_that_is_not_there_is_an_error_and_no_wait(robot, address, hint, tmp_path):
    assert hint in run(tmp_path, robot, env={"RAY_ADDRESS": address}, status=2)
