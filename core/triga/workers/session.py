"""Which cluster a command runs on, and which runtime. Ray starts only when a plan needs it, and once for a sweep."""

import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from triga.cluster import multinode, ray_node
from triga.cluster.placement import Cluster, Plan, place
from triga.config import Config
from triga.results.folder import RunFolder
from triga.results.progress import say
from triga.workers.stopping import handling_signals, stop_at_once
from triga_envs.errors import Stopped, UserError
from triga_envs.machine import gpu_count

if TYPE_CHECKING:
    from triga.workers.runtime import Launcher


class Session:
    """The cluster that one command runs on.

    Ray is found at RAY_ADDRESS; or formed from the nodes of a job; or started here.
    """

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._address = stack, os.environ.get("RAY_ADDRESS")
        self.job = multinode.detect(os.environ)
        self.leader: multinode.Leader | None = None
        self._node: ray_node.Node | None = None
        self._connected = False

    def plan(self, config: Config, *, hypothetical: bool = False) -> Plan:
        plan = place(config, self.cluster(config, hypothetical=hypothetical))
        return replace(plan, in_process=False) if self._address else plan

    def cluster(self, config: Config, *, hypothetical: bool = False) -> Cluster:
        """Return `config.cluster`, filled in from the real cluster. A `hypothetical` one may be larger than that."""
        if not hypothetical:
            config.engine.require()
            config.trainer.require()
        asked = config.cluster
        if hypothetical and asked.nodes and asked.gpus_per_node is not None:
            found = Cluster(asked.nodes, asked.gpus_per_node)
        elif self._address:
            self._connect(self._address)
            from triga.cluster.reservation import survey

            found = survey()
        else:
            found = Cluster(self.job.size if self.job else 1, gpu_count())
        cluster = found.resized(config)
        gpus = cluster.gpus_per_node
        if not (hypothetical or self._address):  # only a cluster that is already there can grow
            if cluster.nodes > found.nodes:
                raise UserError(
                    f"cluster.nodes={cluster.nodes}, but this job has {found.nodes}. Set RAY_ADDRESS to a cluster, or "
                    "start the command on every node with MASTER_ADDR, RANK and WORLD_SIZE, or with srun."
                )
            if gpus > found.gpus_per_node:
                raise UserError(f"cluster.gpus_per_node={gpus}, but this machine has {found.gpus_per_node}.")
        return cluster

    def launcher(self, plan: Plan, folder: RunFolder) -> "Launcher":
        if plan.in_process:
            from triga.workers import local

            return partial(local.launch, plan)
        if "working_dir_files" in folder.path.resolve().parts:
            raise UserError(
                f"run.dir={folder.path} lies in the copy of the working folder that Ray made for this job, and will "
                "delete. Give an absolute run.dir that all nodes share."
            )
        if not self._connected:
            ip, token = self.leader.gather(plan.cluster.gpus_per_node) if self.leader else ray_node.LOOPBACK, _token()
            os.environ.update(ray_node.environment(ip, token))
            self._node = self._stack.enter_context(ray_node.start(ip, token, gpu_count()))
            if self.leader:
                self._stack.enter_context(self.leader.inviting(self._node.address, token, folder.path))
            self._connect(self._node.address, _node_ip_address=ip, _temp_dir=str(self._node.folder))
        from triga.workers.on_ray import launch

        roles = {role: by_role for role, by_role in plan.by_role.items() if by_role}
        counts = (
            f"{len(by_role)} x {role} on {'GPU' if by_role[0].gpus else 'CPU'}" for role, by_role in roles.items()
        )
        say(f"On Ray: {', '.join(counts)}. Logs are in {folder.logs}.")
        return partial(launch.launch, plan, folder, self._check, ranked=self._node is not None)

    def _check(self) -> None:
        """Raise if waiting for nodes has become pointless."""
        for owned in (self._node, self.leader):
            if owned:
                owned.check()

    def _connect(self, address: str, **options: str) -> None:
        if self._connected:
            return
        if "://" in address:
            raise UserError(
                f"RAY_ADDRESS={address} is not a cluster's own address, such as 10.0.0.1:6379 or auto. "
                "From outside a cluster, use `ray job submit`."
            )
        import ray

        from triga.cluster.reservation import reachable

        self._stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its warnings, and stdout is for results
        handler = signal.getsignal(signal.SIGTERM)
        try:
            reachable(address)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)  # type: ignore[arg-type]
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UserError(f"the Ray cluster at {address} cannot be used: {error}") from None
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)
        self._stack.callback(ray.shutdown)
        self._connected = True


def _token() -> str:
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


@contextmanager
def session(wait_s: float) -> Iterator[Session | None]:
    """Open the command's cluster. On a job's other nodes this gives None, once node 0 has succeeded."""
    with ExitStack() as stack:
        stack.enter_context(handling_signals(stop_at_once))  # so that all below is closed in order
        opened = Session(stack)
        if opened.job and opened.job.rank:
            multinode.follow(opened.job, wait_s)
            yield None
            return
        leader = opened.leader = multinode.Leader(opened.job, wait_s) if opened.job else None
        try:
            yield opened
        except BaseException as error:
            if leader:
                signalled = isinstance(error, KeyboardInterrupt | SystemExit)
                status = error.status if isinstance(error, Stopped) else 2 if isinstance(error, UserError) else 1
                leader.dismiss(128 + signal.SIGTERM if signalled else status, "stopped." if signalled else str(error))
            raise
        if leader:
            leader.dismiss(0, "")
