"""What each role sets up inside its Ray worker. These functions run there, on the worker's `Site`."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, cast

import numpy as np
import ray
import torch
import torch.distributed as dist
from torch import Tensor

from triga.collector import Collector
from triga.config import Config
from triga.device import Compute, side_group
from triga.engine import Engine
from triga.policy import Decisions
from triga.ragged import Column, Columns
from triga.runtime import Parcel
from triga.scheduler import roles
from triga.scheduler.actor import Remote, Site
from triga.scheduler.placement import Plan, Route, Seat
from triga.scheduler.sync import Broadcast, Receiver, Sender
from triga.training import sharding
from triga.weights import as_bytes
from triga.worker import Local
from triga_envs import Spec

log = logging.getLogger(__name__)


def send_tensors_as_arrays() -> None:
    """Ray moves arrays without pickling them. A tensor arrives on the CPU, and a view without the rest of its base."""
    ray.util.register_serializer(Tensor, serializer=_to_array, deserializer=_from_array)


def _to_array(tensor: Tensor) -> tuple[np.ndarray, torch.dtype, torch.Size]:
    return as_bytes(tensor).cpu().numpy(), tensor.dtype, tensor.shape


def _from_array(parts: tuple[np.ndarray, torch.dtype, torch.Size]) -> Tensor:
    """Not a closure, which would be pickled anew with every tensor."""
    tensor = torch.empty(parts[2], dtype=parts[1])
    as_bytes(tensor).numpy()[:] = parts[0]
    return tensor


def wrap(value: Any) -> Parcel[Any]:
    """Into this node's object store, from where each trainer rank fetches it."""
    return partial(_fetch, ray.put(value))


def _fetch(reference: Any) -> Any:
    return reference.future().result()  # `ray.get` warns in an actor that has an event loop, even off its thread


@dataclass(frozen=True)
class _RemoteEngine:
    """As much of an `Engine` as a collector uses."""

    worker: Remote
    device: torch.device

    async def act(self, obs: Columns, keys: Tensor, temperature: float, alone: bool = False) -> Decisions:
        return (await self.worker.call(methodcaller("act", obs, keys, temperature, alone))).to(self.device)

    async def encode(self, obs: Columns, chunks: Column) -> Decisions:
        return (await self.worker.call(methodcaller("encode", obs, chunks))).to(self.device)


def prepare(site: Site) -> None:
    torch.set_num_threads(site.cores)
    send_tensors_as_arrays()


async def host_env(config: Config, plan: Plan, seat: Seat, engines: Sequence[Remote], site: Site) -> Spec:
    torch.set_num_threads(1)  # its cores are the simulators'
    mine = {number: shard for number, shard in enumerate(plan.shards) if shard.env == seat.rank}
    envs = await roles.start_envs(config, list(mine.values()), site.cores, bool(seat.gpus), site.tracer, site.stack)
    for (number, shard), env in zip(mine.items(), envs, strict=True):
        engine = cast(Engine, _RemoteEngine(engines[shard.engine].at("engine"), torch.device(env.spec.device)))
        site.objects[f"collector {number}"] = Local(Collector(env, engine, shard.slots, config.slots))
    return envs[0].spec


async def close(site: Site) -> None:
    await site.stack.aclose()


def open_store(site: Site) -> Path | tuple[str, int]:
    """Where trainer ranks and engines meet. On Triga's own machine a file, for torch's server makes DNS queries."""
    ip = ray.util.get_node_ip_address()
    if ip.startswith("127.") and "TRIGA_SCRATCH" in os.environ:
        return Path(os.environ["TRIGA_SCRATCH"]) / f"store_{os.getpid()}"
    listener = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(ip, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    site.objects["store"] = Local(store)
    return ip, port


@dataclass(frozen=True)
class Meeting:
    """What trainer ranks and engines need to find each other."""

    config: Config
    plan: Plan
    address: Path | tuple[str, int]

    @property
    def timeout(self) -> timedelta:
        """Longer than the monitor's, which can say who is waiting for whom."""
        return timedelta(seconds=min(2 * self.config.run.timeout_s + 60, 10**6))

    def store(self, name: str) -> dist.Store:
        store = dist.FileStore(str(self.address)) if isinstance(self.address, Path) else dist.TCPStore(*self.address)
        store.set_timeout(self.timeout)
        return dist.PrefixStore(name, store)

    def compute(self, seat: Seat) -> Compute:
        compute = Compute.detect(self.config.trainer.precision, gpu=bool(seat.gpus))
        if seat.gpus and compute.device.type == "cpu":
            log.warning(f"Ray declares GPUs on node {seat.node}, but it has none. Its workers compute on the CPU.")
        print(f"{seat.name} computes on {compute.describe()}")
        return compute

    def broadcast(self, route: Route, compute: Compute, rank: int) -> Broadcast:
        ends = (self.plan.seats["trainer"][route.trainer], self.plan.seats["engine"][route.engines[0]])
        device = compute.device if all(seat.gpus for seat in ends) else torch.device("cpu")
        store = self.store(f"route {route.engines[0]}")
        return Broadcast(side_group(device, store, rank, 1 + len(route.engines), self.timeout), device)


async def host_engine(meeting: Meeting, spec: Spec, seat: Seat, site: Site) -> None:
    with site.tracer.span("start"):
        config, compute = meeting.config, meeting.compute(seat)
        if config.engine.standalone:
            starting = config.engine.start(config, compute, sleeps="engine" in meeting.plan.sleepers)
            engine = await site.stack.enter_async_context(starting)
        else:
            engine = config.engine.build(roles.build_policy(config, spec, compute), compute)
    engine = site.tracer.watch(engine)
    site.objects.update(engine=Local(engine), receiver=Local(Receiver(engine, compute)))


def join_route(meeting: Meeting, seat: Seat, site: Site) -> None:
    """In an engine's worker. It waits for the trainer's end of the route."""
    route = next(route for route in meeting.plan.routes if seat.rank in route.engines)
    if not route.shared:
        with site.tracer.span("start"):
            receiver = site.objects["receiver"].target
            receiver.broadcast = meeting.broadcast(route, receiver.compute, 1 + route.engines.index(seat.rank))


def host_trainer(meeting: Meeting, spec: Spec, seat: Seat, engines: Sequence[Remote], site: Site) -> None:
    with site.tracer.span("start"):
        config, compute = meeting.config, meeting.compute(seat)
        routes = [route for route in meeting.plan.routes if route.trainer == seat.rank]
        if any(route.shared for route in routes):
            compute.allow_lending()
        compute.join_ranks(meeting.store("trainer"), seat.rank, len(meeting.plan.seats["trainer"]), meeting.timeout)
        policy = roles.build_policy(config, spec, compute, hollow=sharding.wanted(config.trainer))
        trainer = config.trainer.build(config, policy, compute)
        neighbours, listeners = (
            [engines[rank].at("receiver") for route in routes if route.shared == shared for rank in route.engines]
            for shared in (True, False)
        )
        broadcasts = [meeting.broadcast(route, compute, 0) for route in routes if not route.shared]
    sender, thread = (
        Sender(trainer, neighbours, listeners, broadcasts, asyncio.get_running_loop()),
        ThreadPoolExecutor(1),
    )
    site.objects.update(
        trainer=Local(site.tracer.watch(trainer), thread), sender=Local(site.tracer.watch(sender), thread)
    )
