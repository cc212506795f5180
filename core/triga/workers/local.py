"""The runtime for one device: every role in this process, and no Ray."""

from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import psutil
import torch

from triga import builders
from triga.cluster import estimate
from triga.cluster.placement import Plan
from triga.config import Config
from triga.device import Compute
from triga.rollout.collector import Collector
from triga.workers import eval_sets, roles
from triga.workers.handle import Local
from triga.workers.monitor import Monitor
from triga.workers.runtime import ObjectRef, Runtime, T
from triga.workers.trace import Heartbeat, Tracer
from triga_envs import Env, Spec, machine
from triga_envs.machine import cpu_count

_SMALL = 100_000
"""Parameters. More threads gain such a policy nothing, and they spin on the simulators' cores between its calls."""
_SMALL_TO_SERVE = 1_000_000
"""Parameters. Python's own work is most of what such a policy costs, so its threads only take turns with the GIL. On
one core, one that answers a client keeps the GIL, where on several the trainer's would take it at every operation."""


@asynccontextmanager
async def launch(plan: Plan, config: Config) -> AsyncIterator[Runtime]:
    """Start every role in this process.

    Where engine and trainer take turns, they share their weights as far as they can. Otherwise each has its own.
    """
    tracers = {role: Tracer() for role in plan.by_role}
    heartbeats: dict[str, Callable[[], Awaitable[Heartbeat]]] = {
        f"{role} 0": partial(Local(tracer).call, Tracer.heartbeat) for role, tracer in tracers.items()
    }
    monitor, overlap = Monitor(config.run, heartbeats, plan.cluster), plan.overlaps(config)
    async with AsyncExitStack() as stack, monitor.watching():
        gpu, trains = bool(plan.by_role["env"][0].gpus), bool(plan.by_role["trainer"])
        envs = await roles.start_envs(config, plan.env_shards, cpu_count(), gpu, tracers["env"], stack, trains=trains)
        spec = envs[0].spec
        compute = Compute.detect(config.trainer.precision, gpu=bool(plan.by_role["engine"][0].gpus))
        policy = trainer = None
        if trains:
            with tracers["trainer"].span("start"):
                policy = roles.build_policy(config, spec, compute)
        with tracers["engine"].span("start"):
            if policy is None or overlap:
                sampler = roles.build_engine_policy(config, spec, compute)
            else:
                sampler = roles.policy_beside_trainer(policy, compute)
            engine = tracers["engine"].watch(builders.engine(config).build(sampler, compute))
        teacher = None
        if "teacher" in plan.by_role:
            with tracers["teacher"].span("start"):
                teacher = tracers["teacher"].watch(roles.build_teacher(config, spec, compute))
        if policy is not None:
            trainer = tracers["trainer"].watch(builders.trainer(config).build(policy, compute))
        size = sum(parameter.numel() for parameter in sampler.parameters())
        has_frames, serves = any(name.endswith("image") for name in spec.shapes), config.env.calls_policy
        shares_a_core = serves and not has_frames and size < _SMALL_TO_SERVE and bool(machine.cores())
        if shares_a_core or (not has_frames and size < _SMALL):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if shares_a_core:
            stack.enter_context(machine.on_one_core(psutil.Process().cpu_num()))
        set_priority = machine.lower_priority if serves else None
        trainer_thread = ThreadPoolExecutor(1, "trainer", initializer=set_priority) if overlap else None

        async def transfer(version: int) -> None:
            await engine.load(trainer.weights() if trainer and sampler is not policy else (), version)

        def collector(env: Env, slots: range, total_slots: int) -> Local[Collector]:
            return Local(Collector(env, engine, slots, total_slots, config.collecting, teacher))

        async def start_eval_set(name: str, own: Config) -> tuple[Spec, list[Local[Collector]]]:
            env, slots = await eval_sets.start_env(own, spec, 1, cpu_count(), gpu, stack)
            return env.spec, [collector(tracers["env"].watch(env), range(slots), slots)]

        on_gpu = compute.device.type == "cuda"
        yield Runtime(
            spec=spec,
            collectors=[
                collector(env, shard.slots, config.slots) for env, shard in zip(envs, plan.env_shards, strict=True)
            ],
            engines=[Local(engine)],
            trainers=[Local(trainer, trainer_thread)] if trainer else [],
            collector_slots=[len(shard.slots) for shard in plan.env_shards],
            put=_keep_here,
            store=lambda batch: batch,
            takes_turns=bool(plan.sleepers),
            transfer=transfer,
            monitor=monitor,
            reserved_bytes=estimate.reserved_bytes(config, plan, spec) if trainer and on_gpu else 0,
            eval_sets=await eval_sets.start_all(config, spec, Local(engine), start_eval_set),
            teachers=[Local(teacher)] if teacher else [],
        )


def _keep_here(value: T) -> ObjectRef[T]:
    return lambda: value
