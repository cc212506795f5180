"""The runtime for more than one device: a Ray actor for each worker of the plan."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, redirect_stdout
from functools import partial
from pathlib import Path

import ray

from triga import builders
from triga.cluster import estimate
from triga.cluster.placement import Plan, WorkerPlacement
from triga.cluster.reservation import Reservation, reserve
from triga.config import ROLES, Config
from triga.results.folder import RunFolder
from triga.rollout.engine import Engine
from triga.workers import eval_sets
from triga.workers.monitor import Monitor
from triga.workers.on_ray import batch_store, worker_setup
from triga.workers.on_ray.actor import Died, Remote, Setup
from triga.workers.on_ray.weight_sync import Receiver, Sender
from triga.workers.runtime import Runtime
from triga_envs import Spec
from triga_envs.errors import Fault

_FORWARDED = ("HF_", "NCCL_", "GLOO_", "PYTORCH_")
"""The command's variables that also reach the workers of a cluster that someone else started."""


@asynccontextmanager
async def launch(
    plan: Plan, folder: RunFolder, check: Callable[[], None], config: Config, *, ranked: bool
) -> AsyncIterator[Runtime]:
    worker_setup.send_tensors_as_arrays()
    async with (
        reserve(plan, config, folder.path, check, ranked=ranked) as reservation,
        spawn_workers(plan, config, reservation, folder.logs) as workers,
    ):
        monitor = Monitor(config.run, {worker.name: worker.heartbeat for worker in workers.values()}, plan.cluster)
        try:
            async with monitor.watching():
                yield await _start(plan, config, workers, monitor)
                closing = (*plan.by_role["env"], *plan.by_role["engine"])
                await asyncio.gather(*(workers[placed].call(worker_setup.close) for placed in closing))
        except Fault as fault:
            raise fault if isinstance(fault, Died) else await _first_death(list(workers.values())) or fault from None


@asynccontextmanager
async def spawn_workers(
    plan: Plan, config: Config, reservation: Reservation, logs: Path
) -> AsyncIterator[dict[WorkerPlacement, Remote]]:
    """Start an empty worker for each placement in the plan."""
    logs.mkdir(exist_ok=True)
    counts = Counter((placed.node, placed.role) for placed in plan.workers)
    forwarded = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    workers = {}
    try:
        for placed in plan.workers:
            machine = reservation.machines[placed.node]
            # A worker shares its node's cores with those that compute while it does.
            is_overlapped = plan.overlaps(config) and placed.role != "env"
            rivals = ("trainer", "engine", "teacher") if is_overlapped else (placed.role,)
            cores = max(1, machine.cores // sum(counts[placed.node, role] for role in rivals))
            gpus = ",".join(machine.gpus[gpu] for gpu in placed.gpus)
            setup = Setup(
                name=placed.name,
                whereabouts=f"node {placed.node} ({machine.host}, {machine.ip}), {f'GPU {gpus}' if gpus else 'CPU'}",
                cores=cores,
                env={"CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": str(cores)},
                defaults=config.worker_variables(placed.role) | forwarded,
                cwd=Path.cwd(),
                log=logs.resolve() / f"{placed.role}_{placed.rank}.log",
            )
            workers[placed] = Remote.spawn(setup, reservation.on(placed.node))
        with (logs / "ray.log").open("a", 1, "utf-8") as notices, redirect_stdout(notices):  # Ray prints them
            yield workers
    finally:
        for worker in workers.values():
            ray.kill(worker.actor)


async def _start(plan: Plan, config: Config, workers: dict[WorkerPlacement, Remote], monitor: Monitor) -> Runtime:
    trainers, engines, envs = ([workers[placed] for placed in plan.by_role[role]] for role in ROLES)
    teachers = {placed: workers[placed] for placed in plan.by_role.get("teacher", ())}
    peers = worker_setup.CollectorPeers(engines, list(teachers.values()))
    await asyncio.gather(*(worker.call(worker_setup.prepare, config.references) for worker in workers.values()))
    spec, *_ = await asyncio.gather(
        *(workers[placed].call(worker_setup.host_env, config, plan, placed, peers) for placed in plan.by_role["env"])
    )
    rendezvous = worker_setup.Rendezvous(config, plan, await (trainers or engines)[0].call(worker_setup.open_store))
    hosting = asyncio.gather(
        *(workers[s].call(worker_setup.host_engine, rendezvous, spec, s) for s in plan.by_role["engine"])
    )
    # A standalone engine sizes its cache by the memory that it finds free, so it has a shared GPU to itself at first.
    asleep = {"engine"} & set(plan.sleepers) if config.engine.standalone else set()
    if asleep:
        await hosting
        await asyncio.gather(*(engine.at("engine").call(Engine.sleep) for engine in engines))

    async def join_routes() -> None:
        await hosting
        routed = plan.by_role["engine"] if trainers else []
        await asyncio.gather(*(workers[placed].call(worker_setup.join_route, rendezvous, placed) for placed in routed))

    await asyncio.gather(
        *(workers[s].call(worker_setup.host_trainer, rendezvous, spec, s, engines) for s in plan.by_role["trainer"]),
        *(worker.call(worker_setup.host_teacher, rendezvous, spec, placed) for placed, worker in teachers.items()),
        join_routes(),
    )

    async def transfer(version: int) -> None:
        await asyncio.gather(
            *(engine.at("receiver").call(Receiver.load, version) for engine in engines),
            *(trainer.at("sender").call(Sender.send) for trainer in trainers),
        )

    async def start_eval_set(name: str, own: Config) -> tuple[Spec, list[Remote]]:
        own_spec, *_ = await asyncio.gather(
            *(
                workers[placed].call(worker_setup.host_eval_set, name, own, spec, plan, placed, peers)
                for placed in plan.by_role["env"]
            )
        )
        return own_spec, [env.at(f"eval set {name}") for env in envs]

    return Runtime(
        spec=spec,
        collectors=[envs[shard.env].at(f"collector {number}") for number, shard in enumerate(plan.env_shards)],
        engines=[engine.at("engine") for engine in engines],
        trainers=[trainer.at("trainer") for trainer in trainers],
        collector_slots=[len(shard.slots) for shard in plan.env_shards],
        put=worker_setup.put,
        store=partial(batch_store.store, builders.policy(config).workload),
        takes_turns=bool(plan.sleepers),
        transfer=transfer,
        monitor=monitor,
        reserved_bytes=estimate.reserved_bytes(config, plan, spec),
        sleepers=plan.sleepers,
        asleep=asleep,
        eval_sets=await eval_sets.start_all(config, spec, engines[0].at("engine"), start_eval_set),
        teachers=[worker.at("teacher") for worker in teachers.values()],
    )


async def _first_death(workers: Sequence[Remote]) -> Died | None:
    """Return the death of any worker that has died.

    A worker that loses a peer may complain before Ray reports the death, which is the cause.
    """
    await asyncio.sleep(1)
    heartbeats = [asyncio.ensure_future(worker.heartbeat()) for worker in workers]
    await asyncio.wait(heartbeats, timeout=2)
    errors = [heartbeat.exception() for heartbeat in heartbeats if not heartbeat.cancel()]
    return next((error for error in errors if isinstance(error, Died)), None)
