"""What each role sets up inside its Ray worker. These functions run there, on the worker's `WorkerContext`."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import ray
import torch
import torch.distributed as dist
from torch import Tensor

from triga import builders
from triga.cluster.placement import EnvShard, Plan, Route, WorkerPlacement
from triga.config import Config, references
from triga.device import Compute, side_group
from triga.policy import Decisions
from triga.ragged import Column, Columns
from triga.rollout.collector import Collector
from triga.rollout.engine import ActOptions, Engine
from triga.rollout.teacher import Teacher
from triga.training import sharding
from triga.weights import as_bytes
from triga.workers import eval_sets, roles
from triga.workers.handle import Local
from triga.workers.on_ray.actor import Remote, WorkerContext
from triga.workers.on_ray.weight_sync import Broadcast, Receiver, Sender
from triga.workers.runtime import ObjectRef
from triga_envs import Env, Spec

log = logging.getLogger(__name__)


def send_tensors_as_arrays() -> None:
    """Have Ray serialise tensors as NumPy arrays.

    Ray moves arrays without pickling them. A tensor arrives on the CPU, and a view without the rest of its base.
    """
    ray.util.register_serializer(Tensor, serializer=_to_array, deserializer=_from_array)


def _to_array(tensor: Tensor) -> tuple[np.ndarray, torch.dtype, torch.Size]:
    return as_bytes(tensor).cpu().numpy(), tensor.dtype, tensor.shape


def _from_array(parts: tuple[np.ndarray, torch.dtype, torch.Size]) -> Tensor:
    """Rebuild a tensor from its bytes. As a closure, this would be pickled anew with every tensor."""
    tensor = torch.empty(parts[2], dtype=parts[1])
    as_bytes(tensor).numpy()[:] = parts[0]
    return tensor


def put(value: Any) -> ObjectRef[Any]:
    """Put a value into the object store once, for any number of workers to fetch."""
    return partial(_fetch, ray.put(value))


def _fetch(reference: Any) -> Any:
    return reference.future().result()  # `ray.get` warns in an actor that has an event loop, even off its thread


@dataclass(frozen=True)
class _RemoteEngine:
    """An engine in another worker, with as much of the `Engine` protocol as a collector uses."""

    worker: Remote
    device: torch.device

    async def act(self, obs: Columns, keys: Tensor, temperature: float, options: ActOptions) -> Decisions:
        return (await self.worker.call(Engine.act, obs, keys, temperature, options)).to(self.device)

    async def encode(self, obs: Columns, chunks: Column, keys: Tensor | None = None) -> Decisions:
        return (await self.worker.call(Engine.encode, obs, chunks, keys)).to(self.device)


@dataclass(frozen=True)
class _RemoteTeacher:
    worker: Remote
    device: torch.device

    async def label(self, obs: Columns, keys: Tensor) -> Column:
        return (await self.worker.call(Teacher.label, obs, keys)).to(self.device)

    async def score(self, obs: Columns, chunks: Column, temperature: float) -> Tensor:
        return (await self.worker.call(Teacher.score, obs, chunks, temperature)).to(self.device)


@dataclass(frozen=True)
class CollectorPeers:
    """The workers that collectors call: the engines, and any teachers."""

    engines: Sequence[Remote]
    teachers: Sequence[Remote]

    def collector(self, config: Config, env: Env, shard: EnvShard, slots: range, total_slots: int) -> Local[Collector]:
        device = torch.device(env.spec.device)
        engine = cast(Engine, _RemoteEngine(self.engines[shard.engine].at("engine"), device))
        teacher = _RemoteTeacher(self.teachers[shard.teacher].at("teacher"), device) if self.teachers else None
        return Local(Collector(env, engine, slots, total_slots, config.collecting, teacher))


def prepare(context: WorkerContext, secrets: references.References) -> None:
    references.note_in_worker(secrets)
    torch.set_num_threads(context.cores)
    send_tensors_as_arrays()


async def host_env(
    context: WorkerContext, config: Config, plan: Plan, placed: WorkerPlacement, peers: CollectorPeers
) -> Spec:
    torch.set_num_threads(1)  # its cores are the simulators'
    mine = {number: shard for number, shard in enumerate(plan.env_shards) if shard.env == placed.rank}
    trains = bool(plan.by_role["trainer"])
    envs = await roles.start_envs(
        config, list(mine.values()), context.cores, bool(placed.gpus), context.tracer, context.stack, trains=trains
    )
    for (number, shard), env in zip(mine.items(), envs, strict=True):
        context.objects[f"collector {number}"] = peers.collector(config, env, shard, shard.slots, config.slots)
    return envs[0].spec


async def host_eval_set(
    context: WorkerContext,
    name: str,
    config: Config,
    trained_on: Spec,
    plan: Plan,
    placed: WorkerPlacement,
    peers: CollectorPeers,
) -> Spec:
    """Start a set's collector, which uses the engine of this worker's first shard."""
    workers, gpu = len(plan.by_role["env"]), bool(placed.gpus)
    with context.tracer.span("start"):
        env, slots = await eval_sets.start_env(config, trained_on, workers, context.cores, gpu, context.stack)
    shard = next(shard for shard in plan.env_shards if shard.env == placed.rank)
    collector = peers.collector(config, context.tracer.watch(env), shard, range(slots), slots)
    context.objects[f"eval set {name}"] = collector
    return env.spec


async def close(context: WorkerContext) -> None:
    await context.stack.aclose()


def open_store(context: WorkerContext) -> Path | tuple[str, int]:
    """Open the store at which trainer ranks and engines meet, and return its address.

    On Triga's own machine it is a file, because torch's server makes DNS queries.
    """
    ip = ray.util.get_node_ip_address()
    if ip.startswith("127.") and "TRIGA_SCRATCH" in os.environ:
        return Path(os.environ["TRIGA_SCRATCH"]) / f"store_{os.getpid()}"
    listener = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(ip, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    context.objects["store"] = Local(store)
    return ip, port


@dataclass(frozen=True)
class Rendezvous:
    """What trainer ranks and engines need to find each other."""

    config: Config
    plan: Plan
    address: Path | tuple[str, int]

    @property
    def timeout(self) -> timedelta:
        """How long a collective may wait. It outlasts the monitor's deadline, whose message says who waits for whom."""
        return timedelta(seconds=min(2 * self.config.run.timeout_s + 60, 10**6))

    def store(self, name: str) -> dist.Store:
        store = dist.FileStore(str(self.address)) if isinstance(self.address, Path) else dist.TCPStore(*self.address)
        store.set_timeout(self.timeout)
        return dist.PrefixStore(name, store)

    def compute(self, placed: WorkerPlacement) -> Compute:
        compute = Compute.detect(self.config.trainer.precision, gpu=bool(placed.gpus))
        if placed.gpus and compute.device.type == "cpu":
            log.warning(f"Ray declares GPUs on node {placed.node}, but it has none. Its workers compute on the CPU.")
        print(f"{placed.name} computes on {compute.describe()}")
        return compute

    def broadcast(self, route: Route, compute: Compute, rank: int) -> Broadcast:
        ends = (self.plan.by_role["trainer"][route.trainer], self.plan.by_role["engine"][route.engines[0]])
        device = compute.device if all(placed.gpus for placed in ends) else torch.device("cpu")
        store = self.store(f"route {route.engines[0]}")
        return Broadcast(side_group(device, store, rank, 1 + len(route.engines), self.timeout), device)


async def host_engine(context: WorkerContext, rendezvous: Rendezvous, spec: Spec, placed: WorkerPlacement) -> None:
    with context.tracer.span("start"):
        config, compute = rendezvous.config, rendezvous.compute(placed)
        if config.engine.standalone:
            starting = builders.engine(config).start(compute, sleeps="engine" in rendezvous.plan.sleepers)
            engine = await context.stack.enter_async_context(starting)
        else:
            engine = builders.engine(config).build(roles.build_engine_policy(config, spec, compute), compute)
    engine = context.tracer.watch(engine)
    context.objects.update(engine=Local(engine), receiver=Local(Receiver(engine, compute)))


def host_teacher(context: WorkerContext, rendezvous: Rendezvous, spec: Spec, placed: WorkerPlacement) -> None:
    with context.tracer.span("start"):
        teacher = roles.build_teacher(rendezvous.config, spec, rendezvous.compute(placed))
    context.objects["teacher"] = Local(context.tracer.watch(teacher))


def join_route(context: WorkerContext, rendezvous: Rendezvous, placed: WorkerPlacement) -> None:
    """Connect an engine's worker to the broadcast of its weights. This waits for the trainer's end."""
    route = next(route for route in rendezvous.plan.routes if placed.rank in route.engines)
    if not route.shared:
        with context.tracer.span("start"):
            receiver = context.objects["receiver"].target
            receiver.broadcast = rendezvous.broadcast(route, receiver.compute, 1 + route.engines.index(placed.rank))


def host_trainer(
    context: WorkerContext, rendezvous: Rendezvous, spec: Spec, placed: WorkerPlacement, engines: Sequence[Remote]
) -> None:
    with context.tracer.span("start"):
        config, compute = rendezvous.config, rendezvous.compute(placed)
        routes = [route for route in rendezvous.plan.routes if route.trainer == placed.rank]
        if any(route.shared for route in routes):
            compute.allow_ipc()
        compute.join_ranks(
            rendezvous.store("trainer"), placed.rank, len(rendezvous.plan.by_role["trainer"]), rendezvous.timeout
        )
        # A trainer that shards the policy fills it afterwards. One that does not needs only the part that trains.
        meta_init = sharding.is_needed(config.trainer) or not config.algorithm.shards_policy
        policy = roles.build_policy(config, spec, compute, meta_init=meta_init)
        trainer = builders.trainer(config).build(policy, compute)
        ipc_receivers, broadcast_receivers = (
            [engines[rank].at("receiver") for route in routes if route.shared == shared for rank in route.engines]
            for shared in (True, False)
        )
        broadcasts = [rendezvous.broadcast(route, compute, 0) for route in routes if not route.shared]
    sender = Sender(trainer, ipc_receivers, broadcast_receivers, broadcasts, asyncio.get_running_loop())
    thread = ThreadPoolExecutor(1)
    context.objects.update(
        trainer=Local(context.tracer.watch(trainer), thread), sender=Local(context.tracer.watch(sender), thread)
    )
