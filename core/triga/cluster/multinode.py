"""The same command on every node, as a PyTorchJob, PAI-DLC or Slurm starts it.

Node 0 leads: it runs the command. The others lend it their machines, and exit as it does. They talk in lines of JSON
over one connection each. Ray's token is not sent over it, but left in the run folder, which all nodes must see.
"""

import json
import logging
import os
import re
import secrets
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triga.cluster import ray_node
from triga.cluster.placement import spans
from triga.run.progress import say
from triga_envs.errors import RunError, Stopped, UserError
from triga_envs.machine import STOP_SIGNALS, gpu_count

log = logging.getLogger(__name__)

_FAREWELL_S = 20
"""How long a node that has failed waits for the others to connect, so as to tell them."""


@dataclass(frozen=True)
class Job:
    host: str
    port: int
    rank: int
    size: int


def detect(env: Mapping[str, str]) -> Job | None:
    """The nodes that the environment's variables describe, if there are several and they have no Ray already."""

    def number(*names: str) -> int:
        name = next((name for name in names if name in env), None)
        if name is None or not env[name].isdecimal():
            raise UserError(f"this is a job of several nodes, but {name or names[-1]} is not set to a number.")
        return int(env[name])

    if env.get("RAY_ADDRESS"):
        return None
    if (
        "MASTER_ADDR" in env
        and env.get("PET_NNODES", env.get("WORLD_SIZE", "1")) != "1"
        and {"RANK", "PET_NODE_RANK"} & set(env)
    ):
        if "TORCHELASTIC_RUN_ID" in env:
            raise UserError("Triga starts its own workers. Run the command once on each node, without torchrun.")
        port = number("MASTER_PORT") if "MASTER_PORT" in env else 29500
        job = Job(env["MASTER_ADDR"], port, number("PET_NODE_RANK", "RANK"), number("PET_NNODES", "WORLD_SIZE"))
    elif env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        size = number("SLURM_STEP_NUM_NODES")
        if number("SLURM_STEP_NUM_TASKS") != size:
            raise UserError("Triga starts its own workers. Give srun --ntasks-per-node=1.")
        # The first of a list such as gpu[03-05,09],big7.
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
        port = number("MASTER_PORT") if "MASTER_PORT" in env else 20000 + number("SLURM_JOB_ID") % 10000
        job = Job(env.get("MASTER_ADDR", first), port, number("SLURM_NODEID"), size)
    else:
        return None
    if not (job.rank < job.size and 0 < job.port < 2**16):
        raise UserError(f"the job's variables do not fit together: node {job.rank} of {job.size}, port {job.port}.")
    return job


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._lines = connection.makefile("rb", buffering=0)
        # A node that loses power closes nothing.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):
            with suppress(AttributeError):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), 10)

    def send(self, **message: Any) -> None:
        with suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """Return the next message. It is empty once the other end has gone, or if that is no Triga."""
        with suppress(OSError, ValueError):
            message = json.loads(self._lines.readline(2**16))
            return message if isinstance(message, dict) else {}
        return {}

    def ip(self, rank: int) -> str:
        """Return this end's address. Ray takes 127.0.0.1 for a cluster of one, so nodes on one machine get its
        neighbours."""
        ip = self.socket.getsockname()[0]
        return f"127.0.0.{2 + rank % 250}" if ip.startswith("127.") else ip


class Leader:
    def __init__(self, job: Job, wait_s: float) -> None:
        self._job, self._wait_s, self._began = job, wait_s, time.monotonic()
        self._links: dict[int, _Link] = {}
        self._gpus: dict[int, int] = {}
        self._joined: set[int] = set()
        self._errors: list[str] = []
        self._invitation: dict[str, Any] = {}
        self._lock = threading.Lock()
        try:
            self._server = socket.create_server((job.host if job.host.startswith("127.") else "", job.port))
        except OSError as error:
            raise UserError(f"node 0 cannot listen on port {job.port}: {error.strerror}. Set MASTER_PORT.") from None
        threading.Thread(target=self._accept, daemon=True).start()

    def gather(self, gpus: int) -> str:
        """Wait for every node, each with at least `gpus`. Returns the address at which they reach this one."""
        if (missing := self._wait(2)) and not self._errors:
            say(f"Waiting for {missing} of {self._job.size} to join, for up to cluster.wait_s={self._wait_s:g} s.")
        missing = self._wait(self._began + self._wait_s - time.monotonic(), heed_errors=True)
        self.check()
        if missing:
            raise RunError(
                f"{missing} of {self._job.size} did not join {self._job.host}:{self._job.port} within "
                f"cluster.wait_s={self._wait_s:g} s."
            )
        for rank, count in sorted(self._gpus.items()):
            if count < gpus:
                raise UserError(f"node {rank} has {count} GPUs, not {gpus}. Set cluster.gpus_per_node={count}.")
        if max(self._gpus.values()) > gpu_count():
            log.warning(f"node 0 has {gpu_count()} GPUs, so no more are used on any node, though others have more.")
        return self._links[1].ip(0)

    @contextmanager
    def inviting(self, address: str, token: str, folder: Path) -> Iterator[None]:
        """Have the nodes join the Ray at `address`, also any that is restarted later."""
        secret = folder.resolve() / f".token_{secrets.token_hex(4)}"
        secret.touch(0o600)
        try:
            secret.write_text(token, "utf-8")
            with self._lock:
                self._invitation = {"address": address, "secret": str(secret)}
                for link in self._links.values():
                    link.send(**self._invitation)
            deadline = time.monotonic() + max(self._wait_s, ray_node.START_S)
            while missing := sorted(self._links.keys() - self._joined):
                self.check()
                if time.monotonic() > deadline:
                    raise RunError(f"node {spans(missing)} answered, but could not join the Ray at {address}.")
                time.sleep(0.05)
            yield
        finally:
            secret.unlink()

    def check(self) -> None:
        if self._errors:
            raise UserError(self._errors[0])

    def dismiss(self, status: int, message: str) -> None:
        left = self._began + self._wait_s - time.monotonic()
        self._wait(0 if status > 128 else min(left, _FAREWELL_S) if status else left)
        for link in list(self._links.values()):
            link.send(status=status, message=message[:4000])
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _wait(self, seconds: float, *, heed_errors: bool = False) -> str:
        """Returns the names of the nodes that are still missing."""
        deadline = time.monotonic() + seconds
        while len(self._links) < self._job.size - 1 and time.monotonic() < deadline:
            if heed_errors and self._errors:
                break
            time.sleep(0.05)
        missing = [rank for rank in range(1, self._job.size) if rank not in self._links]
        return f"node{'s' * (len(missing) > 1)} {spans(missing)}" if missing else ""

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[_Link(self._server.accept()[0])], daemon=True).start()

    def _serve(self, link: _Link) -> None:
        message = link.receive()
        rank, gpus = message.get("rank"), message.get("gpus")
        if not (isinstance(rank, int) and isinstance(gpus, int) and 0 < rank < self._job.size):
            return
        self._heed(rank, message)
        with self._lock:
            self._gpus[rank], self._links[rank] = gpus, link
            if self._invitation:
                link.send(**self._invitation)
        while message := link.receive():
            self._heed(rank, message)
        if rank not in self._joined:
            self._errors.append(f"node {rank} went away before it had joined. See its output.")

    def _heed(self, rank: int, message: Mapping[str, Any]) -> None:
        if "error" in message:
            self._errors.append(f"on node {rank}: {message['error']}")
        elif "joined" in message:
            self._joined.add(rank)
        elif "stop" in message:
            os.kill(os.getpid(), signal.SIGTERM)


def abandon(error: UserError) -> None:
    """If this is a node of a job, spare the others their wait for it."""
    with suppress(UserError, RunError):
        job = detect(os.environ)
        if job and job.rank:
            _connect(job, _FAREWELL_S).send(rank=job.rank, gpus=0, error=str(error))
        elif job:
            Leader(job, _FAREWELL_S).dismiss(2, str(error))


def follow(job: Job, wait_s: float) -> None:
    """Serve the leader until it ends. Returns if it succeeded, and otherwise raises what it reports."""
    link = _connect(job, wait_s)
    link.send(rank=job.rank, gpus=gpu_count())
    # A node that is told to stop stays until the leader has saved the step, which needs its workers.
    for number in set(STOP_SIGNALS) - {signal.SIGINT}:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: link.send(stop=True))
    with ExitStack() as stack:
        message = link.receive()
        if "address" in message:
            if token := _read(Path(message["secret"]), link):
                ray = ray_node.start(link.ip(job.rank), token, gpu_count(), rank=job.rank, join=message["address"])
                joined = stack.enter_context(ray)
                link.send(joined=True)
                say(f"Node {job.rank} of {job.size} has joined. Progress is on node 0.")
                while not select.select([link.socket], [], [], 1)[0]:
                    joined.check()
            else:
                folder = Path(message["secret"]).parent
                link.send(error=f"run.dir={folder} is not there. Put it on a file system that all nodes share.")
            message = link.receive()
    status, text = message.get("status", 1), f"on node 0: {message.get('message', 'it went away without a word.')}"
    if status:
        raise Stopped(text, status - 128) if status > 128 else UserError(text) if status == 2 else RunError(text)


def _connect(job: Job, wait_s: float) -> _Link:
    deadline, told = time.monotonic() + wait_s, False
    while True:
        try:
            connection = socket.create_connection((job.host, job.port), timeout=5)
            connection.settimeout(None)
            return _Link(connection)
        except OSError as error:
            where = f"node 0 at {job.host}:{job.port}"
            if time.monotonic() > deadline:
                raise RunError(f"{where} did not answer within cluster.wait_s={wait_s:g} s: {error}") from None
            if not told:
                say(f"Waiting for {where}, for up to cluster.wait_s={wait_s:g} s.")
            told = True
            time.sleep(0.5)


def _read(secret: Path, link: _Link) -> str:
    deadline = time.monotonic() + ray_node.VISIBLE_S
    while time.monotonic() < deadline:
        with suppress(OSError):
            return secret.read_text("utf-8")
        if select.select([link.socket], [], [], 0.5)[0]:
            break
    return ""
