"""Claiming a plan's nodes and GPUs from Ray, and checking what each node sees before anything loads."""

import asyncio
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from triga.cluster.placement import Cluster, Plan
from triga.cluster.ray_node import RANK_LABEL, VISIBLE_S, restore_surroundings
from triga.config import Config
from triga.results.progress import say
from triga_envs.errors import RunError, UserError, counted
from triga_envs.machine import cpu_count


@dataclass(frozen=True)
class Machine:
    """One of the plan's nodes."""

    host: str
    ip: str
    cores: int
    gpus: list[str]
    """The CUDA ids of the GPUs that Ray has reserved on this node. The plan's GPU i is `gpus[i]`."""
    file_sizes: dict[str, object]
    """What the node finds at each path that the settings name. It is None where there is nothing."""


@dataclass(frozen=True)
class Reservation:
    """The nodes and GPUs that Ray has set aside for a plan."""

    group: PlacementGroup
    machines: dict[int, Machine]

    def on(self, node: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.group, list(self.machines).index(node))


def reachable(address: str) -> None:
    """Raise at once if nothing listens at a cluster's address. Ray itself would retry for many minutes."""
    host, _, port = address.rpartition(":")
    if host and port.isdecimal():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise ConnectionError(f"nothing answers there ({error}).") from None


def survey() -> Cluster:
    """Count the nodes with GPUs, each with as many as the poorest has. If there are none, count those with CPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpus := [int(node["GPU"]) for node in nodes if node.get("GPU", 0) >= 1]:
        return Cluster(len(gpus), min(gpus))
    return Cluster(max(1, sum(node.get("CPU", 0) >= 1 for node in nodes)), 0)


@asynccontextmanager
async def reserve(
    plan: Plan, config: Config, folder: Path, check: Callable[[], None], *, ranked: bool
) -> AsyncIterator[Reservation]:
    """Reserve a placement group with a bundle on each node that the plan uses. `ranked` nodes know their own numbers.

    A group that is waiting is also the request to an autoscaler. Removing it kills every worker in it.
    """
    gpus: dict[int, int] = {}
    for placed in sorted(plan.workers, key=lambda placed: placed.node):
        gpus[placed.node] = max(gpus.get(placed.node, 0), max(placed.gpus, default=-1) + 1)
    group = ray.util.placement_group(
        [{"CPU": 1, "GPU": count} for count in gpus.values()],
        "STRICT_SPREAD",
        bundle_label_selector=[{RANK_LABEL: str(node)} if ranked else {} for node in gpus],
    )
    try:
        await _wait_for(group, gpus, config.cluster.wait_s, check, quiet_s=30 if ranked else 3)
        yield Reservation(group, await _inspect(group, gpus, config, folder))
    finally:
        ray.util.remove_placement_group(group)


async def _wait_for(
    group: PlacementGroup, gpus: Mapping[int, int], wait_s: float, check: Callable[[], None], quiet_s: float
) -> None:
    began, told = time.monotonic(), ""
    while not await asyncio.to_thread(group.wait, 0.5):
        check()
        most, free = max(gpus.values()), ray.available_resources()
        alive = sum(node["Alive"] for node in ray.nodes())
        awaited = (
            f"{counted(len(gpus), 'node')} with {f'{most} GPUs and ' if most else ''}a CPU free. The "
            f"cluster has {alive}, with {free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs free in all"
        )
        if time.monotonic() - began > wait_s:
            raise RunError(f"waited cluster.wait_s={wait_s:g} s for {awaited}.")
        if time.monotonic() - began > quiet_s and awaited != told:
            say(f"Waiting up to cluster.wait_s={wait_s:g} s for {awaited}.")
            told = awaited


async def _inspect(group: PlacementGroup, gpus: Mapping[int, int], config: Config, folder: Path) -> dict[int, Machine]:
    marker = folder.resolve() / f".seen_{secrets.token_hex(4)}"
    marker.touch()
    paths = {f"run.dir={folder}": str(marker)} | {f"{key}={path}": path for key, path in config.paths().items() if path}
    expected = {setting: sizes for setting, path in paths.items() if (sizes := _file_sizes(path)) is not None}
    try:
        calls = [
            ray.remote(_describe)
            .options(num_gpus=count, max_retries=0, scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle))
            .remote(Path.cwd(), marker, paths)
            for bundle, count in enumerate(gpus.values())
        ]
        machines = dict(zip(gpus, await asyncio.wait_for(asyncio.gather(*calls), config.run.timeout_s), strict=True))
    except (ray.exceptions.RayError, TimeoutError) as error:
        raise RunError(f"a node could not run Triga. Is it installed on every node?\n{error}") from None
    finally:
        marker.unlink()
    problems = []
    for setting, sizes in expected.items():
        seen = {f"{node} ({machine.host})": machine.file_sizes[setting] for node, machine in machines.items()}
        for verb, names in (
            ("does not see", [name for name, found in seen.items() if found is None]),
            ("has other contents at", [name for name, found in seen.items() if found not in (None, sizes)]),
        ):
            problems += [f"node {', '.join(names[:8])} {verb} {setting}."] if names else []
    if problems:
        raise UserError("\n".join([*problems, "Put these on a file system that all nodes share, at the same path."]))
    return machines


def _describe(cwd: Path, marker: Path, paths: Mapping[str, str]) -> Machine:
    """Describe the node on which this task runs, with the files that it finds at `paths`."""
    restore_surroundings(cwd)
    deadline = time.monotonic() + VISIBLE_S
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    seen = {setting: _file_sizes(path) for setting, path in paths.items()}
    gpus = sorted(map(str, ray.get_gpu_ids()), key=lambda name: (len(name), name))
    return Machine(socket.gethostname(), ray.util.get_node_ip_address(), cpu_count(), gpus, seen)


def _file_sizes(name: str) -> object:
    """Return a file's size, or those of the files in a folder. None if there is neither."""
    path = Path(name).expanduser()
    with suppress(OSError):
        if path.is_dir():
            return {file.name: file.stat().st_size for file in path.glob("[!.]*") if file.is_file()}
        return path.stat().st_size
    return None
