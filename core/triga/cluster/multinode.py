"""The same command on every node, as a PyTorchJob, PAI-DLC or Slurm starts it.

Node 0 leads: it runs the command. The others lend it their machines, and exit as it does. They meet in torch's
`TCPStore`, on node 0. Ray's token is not put there, but in the run folder, which all nodes must see.
The store has no login. So a node joins only the Ray that this file names, and from then on heeds only signed values.

    node/RANK      a node's GPUs and address, once it has come
    alive/RANK     a count that rises while that node lives
    invitation     the file that holds the address of node 0's Ray, and its token
    joined/RANK    that node is in Ray
    error, stop    some node cannot go on, or has been told to stop
    ending         node 0's exit status and message
    left/RANK      that node needs the store no longer
"""

import hmac
import json
import logging
import os
import re
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from triga.cluster import ray_node
from triga.cluster.placement import spans
from triga.config.references import redact
from triga.results.progress import say
from triga_envs.errors import RunError, Stopped, UserError, first_line
from triga_envs.machine import STOP_SIGNALS, gpu_count

log = logging.getLogger(__name__)

_POLL_S = 0.1
_HEARTBEAT_S = 0.2
_LIVENESS_CHECK_S = 0.5
"""How often a node checks that node 0 still answers. It must be longer than a heartbeat."""
_ACKNOWLEDGE_S = 5
"""How long node 0 keeps the store open for the others to read how the command has ended."""
_FLUSH_S = 1
"""How long a node that leaves waits for its last writes to reach the store."""
_SILENCE_S = 30
"""How long a node may be silent before it has joined Ray. Node 0 may be silent for four times that, at any time."""
_FAREWELL_S = 20
"""How long a node that has failed waits for the others to connect, so as to tell them."""


@dataclass(frozen=True)
class MultiNodeJob:
    """This node's place in a job of several nodes, and where the first node listens."""

    host: str
    port: int
    rank: int
    size: int


def detect(env: Mapping[str, str]) -> MultiNodeJob | None:
    """Return the nodes that the environment's variables describe, if there are several and they have no Ray already."""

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
        job = MultiNodeJob(
            env["MASTER_ADDR"], port, number("PET_NODE_RANK", "RANK"), number("PET_NNODES", "WORLD_SIZE")
        )
    elif env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        size = number("SLURM_STEP_NUM_NODES")
        if number("SLURM_STEP_NUM_TASKS") != size:
            raise UserError("Triga starts its own workers. Give srun --ntasks-per-node=1.")
        # The first of a list such as gpu[03-05,09],big7.
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
        port = number("MASTER_PORT") if "MASTER_PORT" in env else 20000 + number("SLURM_JOB_ID") % 10000
        job = MultiNodeJob(env.get("MASTER_ADDR", first), port, number("SLURM_NODEID"), size)
    else:
        return None
    if not (job.rank < job.size and 0 < job.port < 2**16):
        raise UserError(f"the job's variables do not fit together: node {job.rank} of {job.size}, port {job.port}.")
    return job


class _Store:
    """A job's `TCPStore`, with JSON values. Node 0 serves it on `listener`. If it is lost, calls raise."""

    def __init__(self, job: MultiNodeJob, listener: socket.socket | None = None) -> None:
        from torch.distributed import TCPStore

        self._store = TCPStore(
            _own_address(listener) if listener else job.host,
            job.port,
            is_master=listener is not None,
            timeout=timedelta(seconds=_SILENCE_S),
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
        self.key = ""
        """Ray's token, once this node has it. It signs what the node sets."""
        self.needs_signatures = False

    def set(self, name: str, value: Any = True) -> None:
        self._store.set(name, self._signed(name, value))

    def get(self, name: str) -> Any:
        """Return a value without waiting. It is None if no node has set it."""
        with suppress(ValueError, TypeError, KeyError):
            stored = self._store.get(name) if self._store.check([name]) else b""
            value = json.loads(stored)["value"]
            if not self.needs_signatures or hmac.compare_digest(stored, self._signed(name, value).encode()):
                return value
        return None

    def report(self, error: str) -> None:
        """Set the job's `error`, unless another node has."""
        self._store.compare_set("error", "", self._signed("error", error))

    def _signed(self, name: str, value: Any) -> str:
        signature = hmac.digest(self.key.encode(), json.dumps([name, value]).encode(), "sha256").hex()
        return json.dumps({"value": value, "signature": signature})


def _listen(job: MultiNodeJob) -> socket.socket:
    """Listen on the address by which the others know node 0.

    Where its name means something else here, as under Kubernetes or Debian's /etc/hosts, that takes all addresses.
    """
    with suppress(OSError):
        address = socket.gethostbyname(job.host)
        if job.host.startswith("127.") or not address.startswith("127."):
            return socket.create_server((address, job.port))
    return socket.create_server((job.host if job.host.startswith("127.") else "", job.port))


def _own_address(listener: socket.socket) -> str:
    return listener.getsockname()[0].replace("0.0.0.0", "127.0.0.1")


def _poll(condition: Callable[[], Any], seconds: float) -> Any:
    """Return the condition's first true value, or its last once the seconds are over."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return value


def _ray_ip(own_ip: str, rank: int) -> str:
    """Return the address that a node gives to Ray.

    Ray takes 127.0.0.1 for a cluster of one, so nodes that share a machine get the loopback addresses after it.
    """
    return f"127.0.0.{2 + rank % 250}" if own_ip.startswith("127.") else own_ip


class Leader:
    """Node 0's side of the meeting."""

    def __init__(self, job: MultiNodeJob, wait_s: float) -> None:
        self._job, self._wait_s = job, wait_s
        self._deadline = time.monotonic() + wait_s
        try:
            listener = _listen(job)
        except OSError as error:
            raise UserError(f"node 0 cannot listen on port {job.port}: {error.strerror}. Set MASTER_PORT.") from None
        self._store = _Store(job, listener)
        self._dismissed = threading.Event()
        self._heartbeats: dict[int, tuple[int, float]] = {}
        """For each node that has yet to join Ray, its last count of heartbeats, and when that was first seen."""
        self._watcher = threading.Thread(target=self._relay_stop, daemon=True)
        self._watcher.start()

    def gather(self, gpus: int) -> str:
        """Wait for every node, each with at least `gpus`. Return the address at which they reach this one."""

        def all_came() -> bool:
            self.check()
            return not self._missing("node")

        if not _poll(all_came, 2):
            say(f"Waiting for {self._named_missing()} to join, for up to cluster.wait_s={self._wait_s:g} s.")
        if not _poll(all_came, self._deadline - time.monotonic()):
            raise RunError(
                f"{self._named_missing()} did not join {self._job.host}:{self._job.port} within "
                f"cluster.wait_s={self._wait_s:g} s."
            )
        self.check()
        nodes = {rank: self._store.get(f"node/{rank}") for rank in range(1, self._job.size)}
        for rank, node in nodes.items():
            if (count := node["gpus"]) < gpus:
                raise UserError(f"node {rank} has {count} GPUs, not {gpus}. Set cluster.gpus_per_node={count}.")
        if max(node["gpus"] for node in nodes.values()) > gpu_count():
            log.warning(f"node 0 has {gpu_count()} GPUs, so no more are used on any node, though others have more.")
        with socket.socket(type=socket.SOCK_DGRAM) as route:  # Connecting it only chooses a route, and sends nothing.
            route.connect((nodes[1]["ip"], self._job.port))
            return _ray_ip(route.getsockname()[0], 0)

    @contextmanager
    def inviting(self, address: str, token: str, folder: Path) -> Iterator[None]:
        """Have the nodes join the Ray at `address`, also any that is restarted later."""

        def all_joined() -> bool:
            self.check()
            return not self._missing("joined")

        secret = folder.resolve() / f".token_{secrets.token_hex(4)}"
        secret.touch(0o600)
        try:
            secret.write_text(json.dumps({"address": address, "token": token}), "utf-8")
            self._store.key = token
            self._store.set("invitation", str(secret))
            if not _poll(all_joined, max(self._wait_s, ray_node.START_S)):
                raise RunError(f"node {spans(self._missing('joined'))} answered, but could not join Ray at {address}.")
            self._store.needs_signatures = True
            yield
        finally:
            secret.unlink()

    def check(self) -> None:
        """Raise what another node has reported, or if one has fallen silent before it joined Ray."""
        if error := self._store.get("error"):
            raise UserError(error)
        now = time.monotonic()
        for rank in self._missing("joined"):
            count = self._store.get(f"alive/{rank}")
            last, since = self._heartbeats.get(rank, (None, now))
            if count != last:
                self._heartbeats[rank] = count, now
            elif now - since > _SILENCE_S:
                raise UserError(f"node {rank} went away before it had joined. See its output.")

    def dismiss(self, status: int, message: str) -> None:
        """Tell the other nodes how the command has ended, and keep the store open until they have read that."""
        try:
            self._store.set("ending", {"status": status, "message": redact(message)[:4000]})
            if status < 128:  # After a signal, nobody waits for the nodes that have yet to come.
                left_s = self._deadline - time.monotonic()
                _poll(lambda: not self._missing("node"), min(left_s, _FAREWELL_S) if status else left_s)
            _poll(lambda: self._missing("left") == self._missing("node"), _ACKNOWLEDGE_S)
        finally:
            self._dismissed.set()
            self._watcher.join()

    def _missing(self, stage: str) -> list[int]:
        """Return the ranks that have not set their key for this stage."""
        if stage == "node" and self._store.needs_signatures:  # All have come, before they had a token to sign with.
            return []
        return [rank for rank in range(1, self._job.size) if not self._store.get(f"{stage}/{rank}")]

    def _named_missing(self) -> str:
        missing = self._missing("node")
        return f"{'nodes' if len(missing) > 1 else 'node'} {spans(missing)} of {self._job.size}"

    def _relay_stop(self) -> None:
        """Send this process SIGTERM once another node has been told to stop.

        A signal to any node stops the run as one to node 0 does.
        """
        while not self._dismissed.wait(_POLL_S):
            if self._store.get("stop"):
                os.kill(os.getpid(), signal.SIGTERM)
                return


class _Follower:
    """Another node's side of the meeting.

    Only a thread of its own calls the store, because a call neither times out nor lets a signal handler run.
    """

    def __init__(self, job: MultiNodeJob, wait_s: float) -> None:
        self._job = job
        self._store, self.ip = _connect(job, wait_s)
        self.invitation: str | None = None
        # The thread passes `joined`, `stopping` and `error` on to node 0.
        self.joined = self.stopping = False
        self.error: str | None = None
        self._ending: dict[str, Any] | None = None
        self._heartbeats = 0
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._exchange, args=[gpu_count()], daemon=True)
        self._thread.start()

    def wait_until(self, condition: Callable[[], Any]) -> dict[str, Any] | None:
        """Wait until the condition holds or node 0 has ended. In the second case, return its status and message.

        The condition may also raise.
        """
        silent_s = 0.0
        while self._thread.is_alive() and silent_s < 4 * _SILENCE_S:
            if condition():
                return None
            before = self._heartbeats
            time.sleep(_LIVENESS_CHECK_S)
            silent_s = silent_s + _LIVENESS_CHECK_S if before == self._heartbeats else 0.0
        return self._ending or {"status": 1, "message": "it went away without a word."}

    def trust_only(self, token: str) -> None:
        self._store.key, self._store.needs_signatures = token, True

    def leave(self) -> None:
        self._leaving.set()
        self._thread.join(_FLUSH_S)

    def _exchange(self, gpus: int) -> None:
        store, rank = self._store, self._job.rank
        with suppress(RuntimeError):
            store.set(f"left/{rank}", False)  # This node may have been restarted.
            store.set(f"node/{rank}", {"gpus": gpus, "ip": self.ip})
            while not self._ending:
                leaving = self._leaving.wait(_HEARTBEAT_S)
                self._heartbeats += 1
                store.set(f"alive/{rank}", self._heartbeats)
                if self.joined:
                    store.set(f"joined/{rank}")
                if self.stopping:
                    store.set("stop")
                if self.error:
                    store.report(self.error)
                self.invitation, self._ending = store.get("invitation"), store.get("ending")
                if leaving:
                    break
            store.set(f"left/{rank}")


def abandon(error: UserError) -> None:
    """If this is a node of a job, report the error to the others, so that they do not wait for it."""
    with suppress(UserError, RunError):
        job = detect(os.environ)
        if job and job.rank:
            follower = _Follower(job, _FAREWELL_S)
            follower.error = redact(f"on node {job.rank}: {error}")
            follower.leave()
        elif job:
            Leader(job, _FAREWELL_S).dismiss(2, str(error))


def follow(job: MultiNodeJob, wait_s: float) -> None:
    """Serve the leader until it ends. Return if it succeeded, and otherwise raise what it reports."""
    follower = _Follower(job, wait_s)
    # A node that is told to stop stays until the leader has saved the step, which needs its workers.
    for number in set(STOP_SIGNALS) - {signal.SIGINT}:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: setattr(follower, "stopping", True))
    with ExitStack() as stack:
        stack.callback(follower.leave)
        ending = follower.wait_until(lambda: follower.invitation)
        if ending is None:
            node = _join_ray(follower, job, stack)
            ending = follower.wait_until(node.check if node else lambda: False)
    assert ending
    status, text = ending["status"], f"on node 0: {ending['message']}"
    if status > 128:
        raise Stopped(text, status - 128)
    if status:
        raise UserError(text) if status == 2 else RunError(text)


def _join_ray(follower: _Follower, job: MultiNodeJob, stack: ExitStack) -> ray_node.Node | None:
    """Start this node's Ray, which `stack` ends. Return None if the token's file never shows here."""
    assert follower.invitation
    secret = Path(follower.invitation)

    def read_secret() -> dict[str, str] | None:
        with suppress(OSError, ValueError):
            if secret.name.startswith(".token_") and not secret.stat().st_mode & 0o077:  # Only its owner can read it.
                return json.loads(secret.read_bytes())
        return None

    if not (ray := _poll(read_secret, ray_node.VISIBLE_S)):
        advice = "Put it on a file system that all nodes share."
        follower.error = f"on node {job.rank}: run.dir={secret.parent} is not there. {advice}"
        return None
    follower.trust_only(ray["token"])
    own_ip = _ray_ip(follower.ip, job.rank)
    starting = ray_node.start(own_ip, ray["token"], gpu_count(), rank=job.rank, join=ray["address"])
    node = stack.enter_context(starting)
    follower.joined = True
    say(f"Node {job.rank} of {job.size} has joined. Progress is on node 0.")
    return node


def _connect(job: MultiNodeJob, wait_s: float) -> tuple[_Store, str]:
    """Return the job's store, and this node's address on the way to it.

    The store would wait for node 0 by itself, but prints a stack trace for each attempt that fails.
    """
    import torch.distributed  # It is slow to import, and node 0 may be waiting only briefly once it answers.

    deadline, told = time.monotonic() + wait_s, False
    while True:
        try:
            with socket.create_connection((job.host, job.port), timeout=5) as probe:
                ip = probe.getsockname()[0]
            return _Store(job), ip
        except (OSError, torch.distributed.DistError) as error:
            where = f"node 0 at {job.host}:{job.port}"
            if time.monotonic() > deadline:
                reason = first_line(error)
                raise RunError(f"{where} did not answer within cluster.wait_s={wait_s:g} s: {reason}.") from None
            if not told:
                say(f"Waiting for {where}, for up to cluster.wait_s={wait_s:g} s.")
            told = True
            time.sleep(0.5)
