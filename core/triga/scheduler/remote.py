"""The runtime for more than one device: a Ray actor for each seat of the plan."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, redirect_stdout
from functools import partial
from operator import methodcaller
from pathlib import Path

import ray

from triga.config import ROLES, Config
from triga.folder import RunFolder
from triga.monitor import Monitor
from triga.runtime import Runtime
from triga.scheduler import tenants
from triga.scheduler.actor import Died, Remote, Setup
from triga.scheduler.placement import Plan, Seat
from triga.scheduler.reservation import Reservation, reserve
from triga_envs.errors import Fault

_FORWARDED = ("HF_", "NCCL_", "GLOO_", "PYTORCH_")
"""The command's variables that also reach the workers of a cluster that someone else started."""


@asynccontextmanager
async def launch(
    plan: Plan, folder: RunFolder, check: Callable[[], None], config: Config, *, ranked: bool
) -> AsyncIterator[Runtime]:
    tenants.send_tensors_as_arrays()
    async with (
        reserve(plan, config, folder.path, check, ranked=ranked) as reservation,
        seated(plan, config, reservation, folder.logs) as workers,
    ):
        monitor = Monitor(config.run, {worker.name: worker.pulse for worker in workers.values()})
        try:
            async with monitor.watching():
                yield await _start(plan, config, workers, monitor)
                closing = (*plan.seats["env"], *plan.seats["engine"])
                await asyncio.gather(*(workers[seat].call(tenants.close) for seat in closing))
        except Fault as fault:
            raise fault if isinstance(fault, Died) else await _first_death(list(workers.values())) or fault from None


@asynccontextmanager
async def seated(plan: Plan, config: Config, reservation: Reservation, logs: Path) -> AsyncIterator[dict[Seat, Remote]]:
    """An empty worker in each seat."""
    logs.mkdir(exist_ok=True)
    counts = Counter((seat.node, seat.role) for seat in plan.workers)
    forwarded = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    workers = {}
    try:
        for seat in plan.workers:
            machine = reservation.machines[seat.node]
            # A worker shares its node's cores with those that compute while it does.
            rivals = ("trainer", "engine") if config.run.max_lag and seat.role != "env" else (seat.role,)
            cores = max(1, machine.cores // sum(counts[seat.node, role] for role in rivals))
            gpus = ",".join(machine.gpus[gpu] for gpu in seat.gpus)
            setup = Setup(
                name=seat.name,
                whereabouts=f"node {seat.node} ({machine.host}, {machine.ip}), {f'GPU {gpus}' if gpus else 'CPU'}",
                cores=cores,
                env={"CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": str(cores)},
                defaults=forwarded,
                cwd=Path.cwd(),
                log=logs.resolve() / f"{seat.role}_{seat.rank}.log",
            )
            workers[seat] = Remote.spawn(setup, reservation.on(seat.node))
        with (logs / "ray.log").open("a", buffering=1) as notices, redirect_stdout(notices):  # Ray prints them
            yield workers
    finally:
        for worker in workers.values():
            ray.kill(worker.actor)


async def _start(plan: Plan, config: Config, workers: dict[Seat, Remote], monitor: Monitor) -> Runtime:
    trainers, engines, envs = ([workers[seat] for seat in plan.seats[role]] for role in ROLES)
    await asyncio.gather(*(worker.call(tenants.prepare) for worker in workers.values()))
    spec, *_ = await asyncio.gather(
        *(workers[seat].call(partial(tenants.host_env, config, plan, seat, engines)) for seat in plan.seats["env"])
    )
    meeting = tenants.Meeting(config, plan, await trainers[0].call(tenants.open_store))
    hosting = asyncio.gather(
        *(workers[s].call(partial(tenants.host_engine, meeting, spec, s)) for s in plan.seats["engine"])
    )
    # A standalone engine sizes its cache by the memory that it finds free, so it has a shared GPU to itself at first.
    asleep = {"engine"} & set(plan.sleepers) if config.engine.standalone else set()
    if asleep:
        await hosting
        await asyncio.gather(*(engine.at("engine").call(methodcaller("sleep")) for engine in engines))

    async def join_routes() -> None:
        await hosting
        await asyncio.gather(*(workers[s].call(partial(tenants.join_route, meeting, s)) for s in plan.seats["engine"]))

    await asyncio.gather(
        *(workers[s].call(partial(tenants.host_trainer, meeting, spec, s, engines)) for s in plan.seats["trainer"]),
        join_routes(),
    )

    async def transfer(version: int) -> None:
        await asyncio.gather(
            *(engine.at("receiver").call(methodcaller("load", version)) for engine in engines),
            *(trainer.at("sender").call(methodcaller("send")) for trainer in trainers),
        )

    return Runtime(
        spec=spec,
        collectors=[envs[shard.env].at(f"collector {number}") for number, shard in enumerate(plan.shards)],
        engines=[engine.at("engine") for engine in engines],
        trainers=[trainer.at("trainer") for trainer in trainers],
        wrap=tenants.wrap,
        transfer=transfer,
        monitor=monitor,
        sleepers=plan.sleepers,
        asleep=asleep,
    )


async def _first_death(workers: Sequence[Remote]) -> Died | None:
    """A worker that loses a peer may complain before Ray reports the death, which is the cause."""
    await asyncio.sleep(1)
    pulses = [asyncio.ensure_future(worker.pulse()) for worker in workers]
    await asyncio.wait(pulses, timeout=2)
    errors = [pulse.exception() for pulse in pulses if not pulse.cancel()]
    return next((error for error in errors if isinstance(error, Died)), None)
