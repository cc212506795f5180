"""Clusters, at length: bash tests/run.sh long"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from common import ROOT, metrics, printed_placements, train, triga, write_rows
from jobs import WITH_TESTS, Job, close, free_port, pytorch_job, ray_cluster, run
from triga.cluster import ray_node
from triga.config import PLACEMENTS
from triga_envs.machine import cache_folder

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def declared():
    with ray_cluster(nodes=2, gpus=8) as (env, _):
        yield env


@pytest.mark.parametrize("preset", PLACEMENTS)
def test_each_worker_is_where_the_plan_printed(robot, declared, preset):
    def python(*arguments):
        settings = [robot, f"placement={preset}", "env.gpu=true", "env.num_envs=64", "rollout.groups=16"]
        env = os.environ | WITH_TESTS | declared
        return subprocess.check_output([sys.executable, "-m", *arguments, *settings], env=env, text=True)

    table = python("walk", "plan")
    assert "on 2 nodes with 8 GPUs each" in table
    assert json.loads(python("empty_workers")) == printed_placements(table)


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


@contextmanager
def users_head(port, *options, **variables):
    """A head from plain `ray start`, kept on loopback. Gives the variables of a client."""
    uv = cache_folder() / "uv/bin"
    env = (
        os.environ
        | WITH_TESTS
        | ray_node.environment(ray_node.LOOPBACK, "token")
        | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}
    )
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"], str(uv)])
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {
            "HOME": folder,
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_START_HOOK": f"{ray_node.__name__}.on_start",
        }
        quiet |= {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")), "RAY_TMPDIR": folder}
        command = ["ray", "start", "--head", "--block", f"--port={port}", *options]
        head = subprocess.Popen(command, env=env | quiet | variables)
        try:
            while not Path(folder, "ray/ray_current_cluster").exists():
                assert head.poll() is None
                time.sleep(0.2)
            yield env | {"RAY_ADDRESS": f"127.0.0.1:{port}", "RAY_TMPDIR": folder}
        finally:
            ray_node.kill(head)


def test_ray_job_submit_and_uv_run(text, robot, tmp_path):
    project, dashboard = tmp_path / "project", free_port()
    project.mkdir()
    (project / "mine.py").write_text("def reward(solution_str): return len(set(solution_str))")
    with users_head(free_port(), f"--dashboard-port={dashboard}", "--include-dashboard=true") as env:
        submit = ["bash", ROOT / "examples/cluster/submit.sh", text, "reward.function=mine.py:reward"]
        options = {"cwd": project, "env": env | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}}
        refused = subprocess.run(submit, capture_output=True, text=True, **options)
        assert refused.returncode and "Give an absolute run.dir" in refused.stdout + refused.stderr
        subprocess.run([*submit, f"run.dir={tmp_path}/job"], check=True, **options)
        assert metrics(tmp_path / "job")[-1]["reward"] > 1 and (tmp_path / "job/logs/engine_0.log").exists()

        uv = ["uv", "run", "--no-project", "--offline", "--python", sys.executable, "python"]
        run("runs/uv", robot, prefix=uv, cwd=project, env=env)
        assert metrics(project / "runs/uv") == close(train(tmp_path / "one", robot))


def test_an_autoscaler_is_asked_for_the_nodes(robot, tmp_path):
    """Ray's own autoscaler, with its provider of nodes on this machine."""
    port, kinds = free_port(), {"ray.head.default": ({}, 0), "gpu": ({"CPU": 1, "GPU": 2}, 2)}
    scaling = {
        "cluster_name": "test",
        "max_workers": 2,
        "provider": {
            "type": "fake_multinode",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "idle_timeout_minutes": 5,
        **{key: {} for key in ("auth", "file_mounts")},
        **{key: [] for key in ("cluster_synced_files", "worker_setup_commands", "worker_start_ray_commands")},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            k: {"resources": r, "node_config": {}, "max_workers": n} for k, (r, n) in kinds.items()
        },
    }
    (tmp_path / "scaling.json").write_text(json.dumps(scaling))
    settings = ["cluster.nodes=2", "cluster.gpus_per_node=2", "placement.trainer=0", "placement.engine=3"]
    options = [f"--autoscaling-config={tmp_path}/scaling.json", "--include-dashboard=false", "--num-cpus=0"]
    variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "4", "RAY_enable_autoscaler_v2": "0"}
    with (
        users_head(port, *options, **variables) as env,
        Job(tmp_path / "run", robot, *settings, "cluster.wait_s=90", env=env) as job,
    ):
        assert "Waiting up to cluster.wait_s=90 s for 2 nodes with 2 GPUs" in job.ends(0)
    assert re.search("node 1 .*GPU 1", job.log("engine 0")) and metrics(tmp_path / "run")[-1]["step"] == 2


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


@pytest.mark.parametrize(
    ("folder", "cover", "hint"),
    [
        ("run", "empty", r"on node 1: run\.dir=.* is not there"),
        ("data", "empty", r"on node 1: data\.train=.* holds no train"),
        ("data", "other", r"node 1 .* has other contents at data\.train="),
    ],
)
def test_a_path_that_differs_on_one_node_is_named_before_anything_loads(text, folder, cover, hint, tmp_path):
    for name in ("run", "empty"):
        (tmp_path / name).mkdir()
    for name in ("data", "other"):
        shutil.copytree(text.parent, tmp_path / name)
    write_rows(tmp_path / "other/train.jsonl", [{"question": "1 + 1", "answer": 2}])
    mount = ["sh", "-c", f'mount --bind {tmp_path / cover} {tmp_path / folder} && exec "$@"', "sh"]
    settings, (first, second) = [tmp_path / "run", text, f"data.train={tmp_path}/data"], pytorch_job(2)
    with Job(*settings, env=second, prefix=["unshare", "--map-root-user", "--mount", *mount, sys.executable]) as other:
        assert re.search(hint, run(*settings, env=first, status=2))
        other.ends(2)
    assert not (tmp_path / "run/logs").exists()


def test_two_hosts_with_addresses_of_their_own(robot, tmp_path):
    """Two network namespaces and a cable between them."""
    hosts = """
        export MASTER_ADDR=10.9.0.1 WORLD_SIZE=2; unset GLOO_SOCKET_IFNAME
        up() { ip link set lo up && ip address add 10.9.0.$1/24 dev end$1 && ip link set end$1 up; }
        export -f up
        RANK=1 unshare --net bash -c 'until up 2; do sleep 0.1; done; exec "$@"' second "$@" &
        sleep 1; ip link add end1 type veth peer name end2 netns $! && up 1 && RANK=0 "$@" && wait $!
    """
    prefix = ["unshare", "--map-root-user", "--net", "bash", "-c", hosts, "first", sys.executable]
    with Job(tmp_path / "job", robot, "optim.eps=1e-4", prefix=prefix) as job:
        job.ends(0)
    assert "10.9.0.1" in job.log("trainer 0") and "10.9.0.2" in job.log("trainer 1")
    assert metrics(tmp_path / "job") == close(train(tmp_path / "one", robot, "optim.eps=1e-4"))


def test_frames_do_not_pass_through_the_runner(robot, tmp_path):
    def peak(pid):
        """Return the peak memory without the libraries' code, of which any first step maps about 13 MB."""
        kilobytes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
        return (int(kilobytes["VmHWM"]) - int(kilobytes["RssFile"])) * 1024

    settings = ["env.wide=true", "env.num_envs=64", "rollout.groups=64", "trainer.microbatch_tokens=64", "optim.lr=0"]
    with Job(tmp_path, robot, *settings, "placement=disaggregated", "run.steps=6", "run.eval_every=0") as job:
        job.until(lambda: "Training in" in job.output)
        pids = [job.process.pid, job.pid("trainer 0")]
        before = list(map(peak, pids))
        job.until_step(2)
        runner, trainer = (peak(pid) - start for pid, start in zip(pids, before, strict=True))
        job.ends(0)
    batch = metrics(tmp_path)[0]["env_steps"] / 2 * 200_000
    assert runner < batch / 5 and trainer > batch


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
