"""What goes wrong on machines with GPUs, shown without one: drivers, PhysX's library, compilers and variables."""

import asyncio
import io
import json
import os
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import toy
from common import metrics, triga
from triga import UserError, builders
from triga.builders import EnvResources
from triga.config import recipes
from triga.device import Compute
from triga_embodied import doctor, toolchain
from triga_envs import assets, machine
from triga_envs.adapters.maniskill import physx
from triga_envs.host.process_env import ProcessEnv
from triga_envs.render import vulkan


@pytest.fixture
def github(monkeypatch):
    """A slow release server on this machine. Gives its `requests`, and the `body` that it answers with."""
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
        packed.writestr(physx.LIBRARY, b"not a library")

    class Releases(BaseHTTPRequestHandler):
        requests, body = [], archive.getvalue()

        def do_GET(self):
            self.requests.append(self.path)
            time.sleep(0.2)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Releases) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(physx, "RELEASES", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield Releases
        server.shutdown()


def test_workers_that_race_for_physx_download_it_once_and_each_finds_it_whole(github, tmp_path):
    def fetch(_):
        physx.fetch(tmp_path, "105")
        return (tmp_path / "physx/105" / physx.LIBRARY).read_bytes()

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(fetch, range(6))) == {b"not a library"} and len(github.requests) == 1


def test_link_assets_fetches_physx_and_a_broken_download_leaves_nothing(github, tmp_path):
    whole, github.body = github.body, github.body[:-30]
    with pytest.raises(physx.NoPhysX, match="could not be fetched"):
        assets.fetch("sapien", tmp_path)
    assert not list(tmp_path.rglob("*.so"))
    github.body = whole
    assets.fetch("sapien", tmp_path)
    version = sys.modules["sapien"].physx.version()
    assert (tmp_path / "sapien/physx" / version / physx.LIBRARY).exists() and version in github.requests[-1]


@pytest.fixture
def gpu_without_physx(github, tmp_path, monkeypatch):
    """A machine that seems to have a GPU, and whose PhysX does not load. Gives how each simulator was launched."""
    launches = []

    async def start(make, rules, slots, processes, launch):
        launches.append(launch)

    vulkan.choose_driver()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(machine, "gpu_count", lambda: 1)
    monkeypatch.setattr(ProcessEnv, "start", start)
    return launches


@pytest.mark.parametrize("physics", ["auto", "cpu", "gpu"])
def test_without_physx_maniskill_simulates_on_the_cpu_and_renders_on_the_gpu(
    physics, gpu_without_physx, github, caplog
):
    config = recipes.load("maniskill_ppo_openvla", [f"env.physics={physics}"])
    starting = builders.env(config).start(EnvResources(slots=2, cores=2, shards=1, gpu=True))
    if physics == "gpu":
        with pytest.raises(UserError, match="PhysX's GPU library could not be loaded"):
            asyncio.run(starting)
        return
    asyncio.run(starting)
    assert [launch.gpu for launch in gpu_without_physx] == [True] and config.env.uses_gpu
    assert ("falls back to env.physics=cpu" in caplog.text) == bool(github.requests) == (physics == "auto")


def test_the_doctor_tries_physx(gpu_without_physx, monkeypatch, capsys):
    for check in ("_driver", "_simulator"):
        monkeypatch.setattr(doctor, check, lambda *_: "")
    doctor.doctor(["maniskill"], None)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("absent  GPU physics") and "could not be loaded" in last


def test_the_doctor_does_not_time_the_first_step(monkeypatch):
    """By the clock here, the first step takes 40 s, and each other half a second."""
    clock, step = [0.0], ProcessEnv.step

    async def timed_step(env, slots, chunks):
        clock[0] += 0.5 if clock[0] else 40
        return await step(env, slots, chunks)

    monkeypatch.setattr(ProcessEnv, "step", timed_step)
    monkeypatch.setattr(doctor, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    assert asyncio.run(doctor._measure(toy.Walk, None, False)).startswith("2 steps a second")


@pytest.mark.parametrize(
    ("back_end", "needs"),
    [("triton", ["g++", "-dev"]), ("sglang", ["ninja-build", "g++"]), ("vllm", ["nvcc"]), ("megatron-core", [])],
)
def test_the_doctor_names_what_each_back_end_lacks(back_end, needs, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "installed", lambda: {back_end: "1.0"})
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda name: str(tmp_path))
    for name, value in {"PATH": str(tmp_path), "CC": "", "CXX": "", "VLLM_USE_FLASHINFER_SAMPLER": "1"}.items():
        monkeypatch.setenv(name, value)
    if needs:
        with pytest.raises(UserError) as error:
            doctor._back_ends()
        assert all(need in str(error.value) for need in needs)
    for name in ("gcc", "c++", "ninja", "nvcc", "Python.h"):
        (tmp_path / name).touch(0o755)
    assert doctor._back_ends().startswith(f"{back_end} 1.0.")
    assert ("no Transformer Engine" in doctor._back_ends()) == (back_end == "megatron-core")


@pytest.mark.slow
def test_a_vulkan_driver_that_crashes_without_its_gpu_ends_no_run(tmp_path):
    """As NVIDIA's does, when it is the only one and the GPUs are hidden from the simulator's process."""
    source = "int vk_icdNegotiateLoaderICDInterfaceVersion(int *version) { return *(volatile int *)0; }"
    compiling = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(compiling, input=source.encode(), check=True)
    listing = {"library_path": str(tmp_path / "driver.so"), "api_version": "1.3.0"}
    (tmp_path / "driver.json").write_text(json.dumps({"file_format_version": "1.0.0", "ICD": listing}))
    env = os.environ | {"VK_ICD_FILENAMES": str(tmp_path / "driver.json"), "XDG_CACHE_HOME": str(tmp_path)}
    stock = subprocess.run([sys.executable, "-c", "import sapien; sapien.render.RenderMaterial()"], env=env)
    assert stock.returncode < 0
    settings = ["smoke=true", "env.processes=1", "eval.episodes=1", f"run.dir={tmp_path / 'run'}"]
    result = triga("train", "maniskill_ppo_mlp", *settings, env=env)
    assert result.returncode == 0 and metrics(tmp_path / "run")[-1]["grad_norm"] > 0, result.stderr


def test_sglangs_nccl_settings_reach_both_ends_of_a_broadcast_and_megatron_gets_one_connection(text):
    config = recipes.load(str(text), ["engine=sglang", "trainer=megatron"])
    nccl = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
    assert config.worker_variables("engine") == nccl and config.worker_variables("env") == {}
    assert config.worker_variables("trainer") == nccl | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_no_engine_inherits_expandable_segments(name, text, monkeypatch):
    monkeypatch.setenv(name, "max_split_size_mb:64,expandable_segments:True")
    off = "max_split_size_mb:64,expandable_segments:False"
    assert recipes.load(str(text), ["engine=sglang"]).engine.environment()[name] == off
    Compute(torch.device("cpu"), torch.float32).allow_ipc()
    assert os.environ[name] == off


def test_vllm_samples_without_flashinfer_where_there_is_no_nvcc(text, tmp_path, monkeypatch):
    engine, name = recipes.load(str(text), ["engine=vllm"]).engine, "VLLM_USE_FLASHINFER_SAMPLER"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert engine.environment()[name] == "0"
    (tmp_path / "nvcc").touch(0o755)
    assert name not in engine.environment()
