"""A Ray node that this process starts and owns. It calls nobody, and nothing of it outlives this process."""

import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from triga_envs.errors import RunError
from triga_envs.machine import adopting_orphans, cpu_count, die_with_parent

LOOPBACK = "127.0.0.1"
VISIBLE_S = 15
"""How long a new file may take to show on another node."""
RANK_LABEL = "triga.node"

START_S = 180
_SOCKET_ROOM = 30
"""The longest temporary folder in which Ray's sockets fit the system's limit on their paths."""


@dataclass(frozen=True)
class Node:
    """A Ray node that runs as a child of this process."""

    address: str
    """The address of the cluster that this node belongs to."""
    process: subprocess.Popen[bytes]
    folder: Path

    def check(self) -> None:
        _check(self.process, self.folder)


def environment(ip: str, token: str) -> dict[str, str]:
    """Return what a node and its driver need, before they import Ray."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(ip != LOOPBACK)),  # 0 keeps it on loopback, on any system
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers have this interpreter already, so there is nothing to upload
        "RAY_USAGE_STATS_ENABLED": "0",
        "no_grpc_proxy": f"{LOOPBACK},{ip}",  # or its metrics go to the node's own agent by way of an HTTP proxy
    }


@contextmanager
def start(ip: str, token: str, gpus: int, *, rank: int = 0, join: str | None = None) -> Iterator[Node]:
    """Start a cluster's head, or `join` the cluster at an address."""
    short = len(tempfile.gettempdir()) <= _SOCKET_ROOM - len("/triga_12345678")
    folder = Path(tempfile.mkdtemp(prefix="triga_", dir=None if short else "/tmp"))
    # Even with usage statistics off, a head asks cloud metadata services who hosts it, unless this file is in its
    # home; and it reports that they are off, unless the address is no URL. Workers get their real home back.
    (folder / "ray_bootstrap_config.yaml").write_bytes(b"{}")
    quiet = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
    ours = {"TRIGA_HOME": str(Path.home()), "TRIGA_SCRATCH": str(folder), "RAY_START_HOOK": f"{__name__}.on_start"}
    # Workers at Ray's usual niceness starve on a busy machine, which looks like a hang.
    tuned = {"RAY_worker_niceness": "0", "RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    options = [f"--address={join}"] if join else ["--head", "--port=0", "--include-dashboard=false", "--no-monitor"]
    options += [f"--node-ip-address={ip}", f"--num-cpus={cpu_count()}", f"--num-gpus={gpus}", f"--temp-dir={folder}"]
    options += [f"--labels={RANK_LABEL}={rank}", "--include-log-monitor=false"]
    options += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    with (folder / "start.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", *options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | environment(ip, token) | quiet | ours | tuned,
            start_new_session=True,  # Ctrl-C is for the runner, which still needs its workers to save the step
        )
    try:
        written, deadline = folder / "ray_current_cluster", time.monotonic() + START_S
        while not (written.exists() and written.read_bytes()):
            _check(process, folder)
            if time.monotonic() > deadline:
                raise RunError(f"Ray did not start within {START_S} s.\n{last_lines(folder / 'start.log')}")
            time.sleep(0.05)
        yield Node(written.read_text("utf-8").strip(), process, folder)
    finally:
        kill(process)
        shutil.rmtree(folder, ignore_errors=True)


def on_start(params: Any, head: bool) -> None:
    """Arrange for Ray's processes to end if their owner is killed. `ray start` calls this hook."""

    def clear_up(*_: Any) -> None:
        _kill(psutil.Process().children(recursive=True))
        shutil.rmtree(os.environ.get("TRIGA_SCRATCH", ""), ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGUSR1, clear_up)
    die_with_parent(by=signal.SIGUSR1)
    params.ray_client_server_port = None  # no flag turns off this server, which takes a fixed port


def restore_surroundings(cwd: Path) -> None:
    """Give a worker the command's working folder, if its node has that, and its real home in place of Ray's own."""
    os.environ["HOME"] = os.environ.get("TRIGA_HOME", str(Path.home()))
    with suppress(OSError):
        os.chdir(cwd)


def last_lines(path: Path, since: str = "") -> str:
    """Return the end of a log, from its last line that starts with `since` if that is near."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
        lines = list(filter(str.strip, file.read().decode(errors="replace").splitlines()))[-12:]
        first = max((number for number, line in enumerate(lines) if since and line.startswith(since)), default=0)
        return "\n".join(f"  {line}" for line in lines[first:])
    return ""


def _check(process: subprocess.Popen[bytes], folder: Path) -> None:
    if process.poll() is not None:
        raise RunError(f"this node's Ray stopped with status {process.poll()}.\n{last_lines(folder / 'start.log')}")


def kill(process: subprocess.Popen[bytes]) -> None:
    """End it and its descendants, and wait for them: a process gives its GPU memory back only as it ends."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        _kill([root, *root.children(recursive=True)])
    process.wait()


def _kill(processes: list[psutil.Process]) -> None:
    with adopting_orphans():
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=10)
