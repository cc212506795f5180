"""Clusters, at length: bash tests/run.sh cluster"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from jobs import WITH_TESTS, Job, close, free_port, pytorch_job, ray_cluster, run
from support import ROOT, metrics, printed_seats, train, triga
from triga.config import PLACEMENTS
from triga.scheduler import node

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def declared():
    with ray_cluster(nodes=2, gpus=8) as (env, _):
        yield env


@pytest.mark.parametrize("preset", PLACEMENTS)
def test_each_worker_is_where_the_plan_printed(robot, declared, preset):
    def python(*arguments):
        settings = [robot, f"placement={preset}", "env.gpu=true", "env.num_envs=64"]
        env = os.environ | WITH_TESTS | declared
        return subprocess.check_output([sys.executable, "-m", *arguments, *settings], env=env, text=True)

    table = python("walk", "plan")
    assert "on 2 nodes with 8 GPUs each" in table
    assert json.loads(python("seats")) == printed_seats(table)


def test_a_cluster_that_is_too_small_is_awaited_and_then_named(robot, tmp_path):
    settings = [robot, "cluster.nodes=2", "placement.trainer=cpu:2", "placement.engine=cpu"]
    with ray_cluster(nodes=1, gpus=0) as (env, add):
        output = run(tmp_path, *settings, "cluster.wait_s=2", env=env, status=1)
        assert "waited cluster.wait_s=2 s for 2 nodes" in output and "cluster has 1" in output
        with Job(tmp_path, *settings, "run.steps=30", env=env) as job:
            job.until(lambda: "Waiting up to" in job.output)
            lost = add()
            job.until_step(2)
            for process in psutil.Process(lost.process.pid).children(recursive=True):
                process.kill()
            add()
            assert "Restart 1 of 3" in job.ends(0)
    assert [line["step"] for line in metrics(tmp_path)] == list(range(31))


def test_ray_job_submit_and_uv_run(robot, tmp_path):
    """On a cluster that has its dashboard, as a user's would."""
    port, dashboard, folder = free_port(), free_port(), Path(f"/tmp/triga_test_{os.getpid()}")
    folder.mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    env = os.environ | WITH_TESTS | node.environment("127.0.0.1", "token") | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}
    env |= {"RAY_USAGE_STATS_REPORT_URL": "nowhere", "RAY_START_HOOK": "triga.scheduler.node.on_start"}
    env["PATH"] = os.pathsep.join(
        [str(Path(sys.executable).parent), env["PATH"], str(Path.home() / ".cache/triga/uv/bin")]
    )
    options = [f"--port={port}", f"--dashboard-port={dashboard}", f"--temp-dir={folder}", "--include-dashboard=true"]
    head = subprocess.Popen(["ray", "start", "--head", "--block", *options], env=env | {"HOME": str(folder)})
    try:
        while not (folder / "ray_current_cluster").exists():
            assert head.poll() is None
            time.sleep(0.2)
        project = tmp_path / "project"
        project.mkdir()
        (project / "mine.py").write_text("def reward(solution_str): return len(set(solution_str))")
        submit = [
            "bash",
            ROOT / "examples/cluster/submit.sh",
            "arithmetic_grpo_smollm",
            "smoke=true",
            "run.eval_every=0",
        ]
        options = {"cwd": project, "env": env | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}}
        refused = subprocess.run(submit, capture_output=True, text=True, **options)
        assert refused.returncode and "Give an absolute run.dir" in refused.stdout + refused.stderr
        subprocess.run([*submit, "reward.function=mine.py:reward", f"run.dir={tmp_path}/job"], check=True, **options)
        assert metrics(tmp_path / "job")[-1]["grad_norm"] > 0 and (tmp_path / "job/logs/engine_0.log").exists()

        uv = ["uv", "run", "--no-project", "--offline", "--python", sys.executable, "python"]
        run("runs/uv", robot, prefix=uv, cwd=project, env=env | {"RAY_ADDRESS": f"127.0.0.1:{port}"})
        assert metrics(project / "runs/uv") == close(train(tmp_path / "one", robot))
    finally:
        node._kill(head)
        shutil.rmtree(folder)


def test_when_a_job_fails_every_node_does_and_the_traceback_shows_once(text, tmp_path):
    (tmp_path / "bad.py").write_text("def reward(solution_str):\n    return 1 / 0")
    settings, (first, second) = [text, f"reward.function={tmp_path}/bad.py:reward"], pytorch_job(2)
    with Job(tmp_path / "run", *settings, env=second) as follower:
        output = run(tmp_path / "run", *settings, env=first, status=1)
        assert "ZeroDivisionError" in follower.ends(1)
    assert output.count("Traceback") == output.count("return 1 / 0") == 1 and "error: env " in output


def test_sigterm_on_any_node_saves_the_step(robot, tmp_path):
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    slurm |= {"MASTER_PORT": str(free_port())}
    settings = [robot, "run.steps=100000", "run.save_every=0", "placement.engine=cpu"]
    with (
        Job(tmp_path, *settings, env=slurm | {"SLURM_NODEID": "0"}) as leader,
        Job(tmp_path, *settings, env=slurm | {"SLURM_NODEID": "1"}) as follower,
    ):
        follower.until_step(2)
        follower.process.terminate()
        leader.ends(143)
        follower.ends(143)
    assert leader.folder.latest() == metrics(tmp_path)[-1]["step"]


@pytest.mark.parametrize("hidden", ["run.dir", "data.train"])
def test_a_path_that_one_node_lacks_is_named_before_anything_loads(text, hidden, tmp_path):
    paths = {"run.dir": tmp_path / "run", "data.train": shutil.copytree(text.parent, tmp_path / "data")}
    paths["run.dir"].mkdir()
    # The second node checks its config while it still sees the folder, which is then covered for it alone.
    cover = f'(until [ -e {tmp_path}/now ]; do sleep 0.1; done; mount -t tmpfs none {paths[hidden]}) & exec "$@"'
    covered = ["unshare", "--map-root-user", "--mount", "sh", "-c", cover, "sh", sys.executable]
    settings, (first, second) = [paths["run.dir"], text, f"data.train={paths['data.train']}"], pytorch_job(2)
    with Job(*settings, env=second, prefix=covered) as follower:
        follower.until(lambda: "Waiting for node 0" in follower.output)
        (tmp_path / "now").touch()
        output = run(*settings, env=first, status=2)
        follower.ends(2)
    assert "node 1" in output and f"{hidden}={paths[hidden]}." in output and not (tmp_path / "run/logs").exists()


def test_forced_sleep_changes_no_bit_and_memory_is_flat_over_200_steps(text, tmp_path):
    settings = [text, "placement.trainer=cpu:2", "algorithm=ppo", "run.eval_every=25", "run.save_every=20"]
    settings += ["rollout.max_new_tokens=3", "optim.lr=1e-4"]
    run(tmp_path / "awake", *settings, "run.steps=25")
    with Job(tmp_path / "asleep", *settings, "run.steps=230", "placement.take_turns=true") as job:
        resident = []
        for step in (25, 225):
            job.until_step(step)
            pids = [job.process.pid, *map(job.pid, ["trainer 0", "trainer 1", "engine 0", "env 0"])]
            resident.append([psutil.Process(pid).memory_info().rss / 2**20 for pid in pids])
        job.ends(0)
    print("MiB in the runner, trainers, engine and env at steps 25 and 225:", resident)
    assert metrics(tmp_path / "asleep")[:26] == metrics(tmp_path / "awake")
    assert all(late < 1.02 * early for early, late in zip(*resident, strict=True)), resident


def test_the_small_vla_takes_steps_on_two_ranks_and_is_evaluated_anywhere(tmp_path):
    settings = ["maniskill_ppo_smallvla", "smoke=true", "optim.eps=1e-4", "env.processes=1"]
    run(tmp_path / "ray", *settings, "placement.trainer=cpu:2")
    lines = metrics(tmp_path / "ray")
    assert lines == close(train(tmp_path / "one", *settings), 1e-3) and lines[-1]["grad_norm"] > 0
    assert next(tmp_path.glob("ray/episodes/step_2/*.mp4")).stat().st_size > 1000
    for placement in ([], ["placement.trainer=cpu:3"]):
        result = triga("eval", tmp_path / "ray", "eval.record=0", *placement, check=True)
        assert ("On Ray" in result.stderr) == bool(placement)
        assert json.loads(result.stdout)["means"]["return"] == pytest.approx(lines[-1]["eval/return"], abs=1e-4)
