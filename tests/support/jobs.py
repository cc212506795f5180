"""The `triga` command as a process to watch and to harm, and Ray clusters to run it on."""

import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from common import ROOT, metrics
from triga.cluster import ray_node
from triga.results.folder import RunFolder

WITH_TESTS = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")]))}


class Job:
    """`triga train`, with `env=walk`. It remembers every process that it has seen under itself."""

    def __init__(self, folder, *arguments, env=(), prefix=(sys.executable,), cwd=None):
        self.folder, self.seen = RunFolder(Path(folder)), set()
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, prefix), "-m", "walk", "train", *map(str, arguments), f"run.dir={folder}"],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            env=os.environ | WITH_TESTS | dict(env),
            cwd=cwd,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (self.process, *self.seen):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return os.pread(self._output.fileno(), 2**24, 0).decode()

    def until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            with suppress(psutil.NoSuchProcess):
                self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
            time.sleep(0.1)

    def until_step(self, step):
        self.until(lambda: any(line["step"] >= step for line in self.folder.metrics()))

    def pid(self, worker):
        return int(re.findall(rf"^{worker}: pid (\d+)", self.log(worker), re.MULTILINE)[-1])

    def log(self, worker):
        return (self.folder.logs / f"{worker.replace(' ', '_')}.log").read_text()

    def alive(self):
        def running(process):
            with suppress(psutil.NoSuchProcess):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

        return list(filter(running, self.seen))

    def ends(self, status=0):
        """Wait for it to exit with this status, leaving no process. Returns its output."""
        self.until(lambda: self.process.poll() is not None)
        assert self.process.returncode == status, self.output
        assert not self.alive()
        return self.output


def run(folder, *arguments, status=0, **options):
    with Job(folder, *arguments, **options) as job:
        return job.ends(status)


def learns_arithmetic(folder, *settings):
    """The whole recipe, on Ray. Guessing one of the two numbers would be right half of the time."""
    with Job(folder, "arithmetic_grpo_smollm", *settings) as job:
        job.until(lambda: job.process.poll() is not None, seconds=7200)
        assert "On Ray" in job.ends()
    first, *steps = metrics(folder)
    gap = max(line["logprob_gap"] for line in steps)
    print(f"held out: {first['eval/success']:.1%} to {steps[-1]['eval/success']:.1%}; largest gap: {gap:.1e}")
    assert first["eval/success"] < 0.3 and steps[-1]["eval/success"] > 0.8 and gap < 1e-3


def close(lines, tolerance=1e-4):
    def near(value):
        return value if value is None else pytest.approx(value, rel=tolerance, abs=tolerance / 10)

    return [{name: near(value) for name, value in line.items()} for line in lines]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def pytorch_job(size):
    """The variables of each node."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    return [shared | {"RANK": str(rank)} for rank in range(size)]


@contextmanager
def ray_cluster(nodes, gpus):
    """Nodes that declare GPUs which are not there. Gives the variables of a client, and a way to add a node."""
    token = secrets.token_hex(16)
    with ExitStack() as stack:
        started = []

        def add():
            with patch.dict(os.environ, WITH_TESTS):
                join = started[0].address if started else None
                started.append(
                    stack.enter_context(ray_node.start(f"127.0.0.{2 + len(started)}", token, gpus, join=join))
                )
            return started[-1]

        for _ in range(nodes):
            add()
        env = ray_node.environment("127.0.0.2", token) | {"RAY_ADDRESS": started[0].address}
        yield env | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}, add


EAVESDROPPED = textwrap.dedent("""
    import fcntl, os, psutil, select, socket, struct, subprocess, sys
    lo = socket.socket()
    fcntl.ioctl(lo, 0x8914, struct.pack("16sH22x", b"lo", 1))
    proxy = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if not k.lower().startswith(("ray_", "gloo_", "no_proxy"))}
    env |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], url)
    job, listening = subprocess.Popen([sys.executable, *sys.argv[1:]], env=env), set()
    while job.poll() is None:
        if select.select([proxy], [], [], 0.3)[0]:
            sys.exit(f"the proxy heard {proxy.accept()[0].recv(200)}")
        listening |= {c.laddr.ip for c in psutil.net_connections("tcp") if c.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening
    counters = [line.split() for line in open("/proc/net/snmp") if line.startswith("Ip:")]
    assert dict(zip(*counters))["OutNoRoutes"] == "0", "something tried to leave the machine"
    sys.exit(job.returncode)
""")
