"""From a config and a description of a cluster to a plan. A pure function, which imports neither torch nor Ray."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from triga.config import ROLES, Config, eval_sets
from triga_envs import machine
from triga_envs.errors import UserError

_MOST_WORKERS = 2**16
_MOST_RECEIVERS = 8
"""The most engines in one broadcast of the weights."""


@dataclass(frozen=True)
class Cluster:
    """The shape of a cluster: its nodes, and the GPUs in each."""

    nodes: int
    gpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @cached_property
    def is_this_machine(self) -> bool:
        return self.nodes == 1 and self.gpus_per_node <= machine.gpu_count()

    def resized(self, config: Config) -> "Cluster":
        """Return this cluster with whichever of `cluster.nodes` and `cluster.gpus_per_node` are set."""
        asked = config.cluster
        gpus = self.gpus_per_node if asked.gpus_per_node is None else asked.gpus_per_node
        return Cluster(asked.nodes or self.nodes, gpus)


@dataclass(frozen=True)
class WorkerPlacement:
    """Where one worker runs."""

    role: str
    rank: int
    node: int
    gpus: tuple[int, ...] = ()
    """The worker's GPUs, numbered within its node. A CPU worker has none."""

    @property
    def name(self) -> str:
        return f"{self.role} {self.rank}"

    @property
    def devices(self) -> set[tuple[int, int]]:
        return {(self.node, gpu) for gpu in self.gpus}


@dataclass(frozen=True)
class EnvShard:
    """One collector: its slots, the env worker that holds it, and the engine and any teacher that serve it."""

    slots: range
    env: int
    engine: int
    teacher: int = 0


@dataclass(frozen=True)
class Route:
    """How weights go from one trainer rank to some engines."""

    trainer: int
    engines: tuple[int, ...]
    shared: bool
    """They are on its GPU, and read its memory by CUDA IPC. Otherwise it broadcasts to them."""


@dataclass(frozen=True)
class Plan:
    """Where each worker of a run lies, which talk to which, and which take turns on a GPU."""

    cluster: Cluster
    by_role: dict[str, list[WorkerPlacement]]
    """Each role's workers, in the order of their ranks."""
    env_shards: list[EnvShard]
    routes: list[Route]
    sleepers: tuple[str, ...]
    """The roles that leave their device while the other phase runs."""
    in_process: bool
    """Whether all roles can share one process."""

    @property
    def workers(self) -> list[WorkerPlacement]:
        return [placed for workers in self.by_role.values() for placed in workers]

    def overlaps(self, config: Config) -> bool:
        """Return whether collection goes on while the trainer works."""
        return (config.run.max_lag > 0 or config.env.calls_policy) and not self.sleepers

    def without_trainer(self) -> "Plan":
        """Return the plan of an evaluation, in which the engines read their weights from a checkpoint. It has no
        teacher."""
        by_role = {role: [] if role == "trainer" else self.by_role[role] for role in ROLES}
        return replace(self, by_role=by_role, routes=[], sleepers=())


def place(config: Config, cluster: Cluster) -> Plan:
    """Return the plan, or one `UserError` with every reason why there is none."""
    given = {role: getattr(config.placement, role) for role in ROLES}
    env_on_gpu = cluster.gpus > 0 and eval_sets.any_env_uses_gpu(config)
    preset = _preset(config, cluster, env_on_gpu) if None in (given["trainer"], given["engine"]) or env_on_gpu else {}
    by_role: dict[str, list[WorkerPlacement]] = {}
    problems = []
    for role in ROLES:
        # Unless it is given a place, a CPU environment gets a worker beside each engine.
        if role == "env" and given[role] is None and not env_on_gpu:
            by_role[role] = [WorkerPlacement(role, engine.rank, engine.node) for engine in by_role["engine"]]
            continue
        setting = preset[role] if given[role] is None else given[role]
        source = f"placement={config.placement.name}" if given[role] is None else f"placement.{role}={setting}"
        try:
            by_role[role] = _place_role(
                role, setting, cluster, config.engine.tensor_parallel if role == "engine" else 1
            )
        except ValueError as error:
            by_role[role] = []
            problems.append(f"{source} {error}")
    by_role["env"] = by_role["env"][: _most_collectors(config)]
    if config.has_teacher_role:
        try:
            by_role["teacher"] = _place_teachers(config.placement.teacher, by_role["engine"], cluster)
        except ValueError as error:
            problems.append(f"placement.teacher={config.placement.teacher} {error}")

    trained_on = {device for placed in by_role["trainer"] for device in placed.devices}
    others = (role for role in by_role if role != "trainer")
    sharing = [role for role in others if any(placed.devices & trained_on for placed in by_role[role])]
    if config.env.calls_policy:  # They share the GPU's memory, since an answer cannot wait for an engine to wake.
        sharing = []
    if config.placement.take_turns or "engine" in sharing:
        sleepers: tuple[str, ...] = ("trainer", "engine")
    else:
        sleepers = ("trainer",) if sharing else ()
    if "teacher" in sharing or (config.placement.take_turns and "teacher" in by_role):
        sleepers += ("teacher",)
    problems += config.trainer.validate_ranks(len(by_role["trainer"])) if by_role["trainer"] else ()
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))

    trainer, engine, env = (by_role[role][0] for role in ROLES)
    in_process = (
        all(len(by_role[role]) == 1 and by_role[role][0].node == 0 for role in ROLES)
        and (trainer.gpus == engine.gpus == (0,) or not (trainer.gpus or engine.gpus))
        and not (config.has_teacher_role and config.placement.teacher)
        and env.gpus in ((), trainer.gpus)
        and (
            bool(trainer.gpus)
            or (config.placement.name in ("single", "collocated", "auto") and not any(given.values()))
        )
        and not (config.placement.take_turns or config.trainer.standalone or config.engine.standalone)
    )
    # On a CPU the engine and the simulators want the same cores, so overlapping them would only halve the batches.
    overlaps = config.env.steps_in_processes and bool(engine.gpus)
    per_worker = config.env.shards or (2 if overlaps else 1)
    shards = _shards(config, per_worker, len(by_role["env"]), len(by_role["engine"]), len(by_role.get("teacher", ())))
    return Plan(cluster, by_role, shards, _routes(by_role["trainer"], by_role["engine"]), sleepers, in_process)


def _preset(config: Config, cluster: Cluster, env_on_gpu: bool) -> dict[str, str]:
    """Return each role's devices under the named placement, written as in `placement.trainer=0-3`.

    Until `auto` has made its choice, it stands for `collocated`.
    """
    name, width, total = config.placement.name, config.engine.tensor_parallel, cluster.gpus
    if not total:
        return dict.fromkeys(ROLES, "cpu" if name == "single" else f"cpu:{cluster.nodes}")
    if name == "single":
        return {"trainer": "0", "engine": f"0-{width - 1}", "env": "0"}
    every = f"0-{total - 1}"
    if name in ("collocated", "auto") or (name == "hybrid" and not env_on_gpu):
        return dict.fromkeys(ROLES, every)

    # Engines come first, so that their tensor-parallel groups line up with the nodes.
    env_gpus = 1 if env_on_gpu else 0
    trainer_gpus = 1 if name == "disaggregated" else 0
    if total < (least := width + env_gpus + trainer_gpus):
        raise UserError(
            f"placement={name} needs at least {least} GPUs, but this cluster has {total}. Use placement=collocated."
        )
    collecting = max(total // 2, width + env_gpus) if name == "disaggregated" else total
    engines = max(width, collecting // (1 + env_gpus) // width * width)
    collecting = collecting if env_on_gpu else engines
    trainer = every if name == "hybrid" else f"{collecting}-{total - 1}"
    return {"trainer": trainer, "engine": f"0-{engines - 1}", "env": f"{engines}-{collecting - 1}"}


def _place_teachers(setting: str | None, engines: Sequence[WorkerPlacement], cluster: Cluster) -> list[WorkerPlacement]:
    """Unless it is given a place, a teacher lies on the first GPU of each engine, and engines on one GPU share it."""
    if setting is not None:
        return _place_role("teacher", setting, cluster, 1)
    places = dict.fromkeys((engine.node, engine.gpus[:1]) for engine in engines)
    return [WorkerPlacement("teacher", rank, node, gpus) for rank, (node, gpus) in enumerate(places)]


def _place_role(role: str, setting: str, cluster: Cluster, width: int) -> list[WorkerPlacement]:
    """Place a role's workers, each on `width` GPUs. A `ValueError` holds the end of a sentence about the setting."""
    match = re.fullmatch(
        r"(cpu|\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)(?::(\d{1,9}))?", "".join(setting.lower().split())
    )
    if not match:
        raise ValueError("is not a place. Write 0-3 for GPUs, 0-3:8 for 8 workers on them, or cpu:2.")
    count = int(match[2]) if match[2] else None
    if count is not None and not 1 <= count <= _MOST_WORKERS:
        raise ValueError(f"asks for {count} workers. Give between 1 and {_MOST_WORKERS}.")
    if match[1] == "cpu":
        if width > 1:
            raise ValueError(f"has no GPUs for engine.tensor_parallel={width}.")
        return [WorkerPlacement(role, rank, rank * cluster.nodes // (count or 1)) for rank in range(count or 1)]

    gpus = [divmod(gpu, cluster.gpus_per_node) for gpu in _gpus(match[1], cluster)]
    if len(gpus) % width:
        raise ValueError(f"gives the engine {len(gpus)} GPUs, which engine.tensor_parallel={width} does not divide.")
    groups = [gpus[start : start + width] for start in range(0, len(gpus), width)]
    if split := next((group for group in groups if group[0][0] != group[-1][0]), None):
        raise ValueError(
            f"spreads an engine of engine.tensor_parallel={width} over nodes {split[0][0]} and {split[-1][0]}. "
            f"Each must lie inside one node of {cluster.gpus_per_node} GPUs."
        )
    count = count or len(groups)
    if count < len(groups):
        raise ValueError(f"leaves GPUs idle: {len(gpus)} GPUs take at least {len(groups)} workers.")
    if count > len(groups) and role == "trainer":
        raise ValueError("puts two trainer ranks on one GPU, which NCCL refuses. Give each rank a GPU.")
    chosen = (groups[rank * len(groups) // count] for rank in range(count))
    return [
        WorkerPlacement(role, rank, group[0][0], tuple(gpu for _, gpu in group)) for rank, group in enumerate(chosen)
    ]


def _gpus(ranges: str, cluster: Cluster) -> list[int]:
    gpus: list[int] = []
    for part in ranges.split(","):
        first, last = int(part.partition("-")[0]), int(part.rpartition("-")[2])
        if first > last:
            raise ValueError(f"counts backwards. Write {last}-{first}.")
        if last >= cluster.gpus:
            has = f"{cluster.gpus} ({spans(range(cluster.gpus))})" if cluster.gpus else "none"
            raise ValueError(
                f"asks for GPU {last}, but this cluster has {has}. Leave it to the preset, use cpu:N, or set "
                "cluster.nodes and cluster.gpus_per_node to a cluster that is yet to come."
            )
        gpus += range(first, last + 1)
    if len(set(gpus)) < len(gpus):
        raise ValueError("names a GPU twice. For several workers on one, add their number, as in 0-3:8.")
    return sorted(gpus)


def _most_collectors(config: Config) -> int:
    """Return the most collectors that a step has work for.

    Each collector needs a slot. With whole episodes it also needs a group, since a group stays with one collector.
    """
    if config.env.calls_policy:  # All its clients call one port.
        return 1
    return config.slots if config.rollout.horizon else min(config.slots, config.rollout.groups)


def _shards(config: Config, per_worker: int, envs: int, engines: int, teachers: int) -> list[EnvShard]:
    """Divide the slots among collectors: `per_worker` in each env worker, or more if an engine would get none."""
    count = min(_most_collectors(config), max(envs * per_worker, engines, teachers))
    bounds = itertools.pairwise(config.slots * shard // count for shard in range(count + 1))
    serving = (envs, min(engines, count), min(teachers, count))
    return [EnvShard(range(*bound), *(n * each // count for each in serving)) for n, bound in enumerate(bounds)]


def _routes(trainers: Sequence[WorkerPlacement], engines: Sequence[WorkerPlacement]) -> list[Route]:
    """Decide how the weights reach each engine.

    Every rank has each bucket whole, so the broadcasts are spread over the ranks, and each stays with one node's
    engines. NCCL takes each GPU once, so engines that share one are in different broadcasts.
    """
    owners = {(placed.node, placed.gpus[0]): placed.rank for placed in trainers if placed.gpus}
    by_ipc: dict[int, list[int]] = {}
    by_broadcast: dict[tuple[int, int], list[int]] = {}
    seen: Counter[tuple[int, int] | None] = Counter()
    for placed in engines:
        device = (placed.node, placed.gpus[0]) if placed.gpus else None
        if device in owners:
            by_ipc.setdefault(owners[device], []).append(placed.rank)
        else:
            by_broadcast.setdefault((placed.node, seen[device] if device else 0), []).append(placed.rank)
            seen[device] += 1
    broadcasts = [
        tuple(ranks[start : start + _MOST_RECEIVERS])
        for ranks in by_broadcast.values()
        for start in range(0, len(ranks), _MOST_RECEIVERS)
    ]
    routes = [Route(trainer, tuple(ranks), shared=True) for trainer, ranks in by_ipc.items()]
    return routes + [
        Route(n * len(trainers) // len(broadcasts), ranks, shared=False) for n, ranks in enumerate(broadcasts)
    ]


def spans(numbers: Sequence[int]) -> str:
    """Write ascending numbers as ranges, such as 0-3,6."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
