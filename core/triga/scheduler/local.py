"""The runtime for one device: every role in this process, and no Ray."""

from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import torch

from triga.collector import Collector
from triga.config import ROLES, Config
from triga.device import Compute
from triga.monitor import Monitor
from triga.runtime import Runtime
from triga.scheduler import roles
from triga.scheduler.placement import Plan
from triga.trace import Pulse, Tracer
from triga.worker import Local
from triga_envs.machine import cpu_count

_SMALL = 100_000
"""Parameters. More threads gain such a policy nothing, and they spin on the simulators' cores between its calls."""


@asynccontextmanager
async def launch(plan: Plan, config: Config) -> AsyncIterator[Runtime]:
    """At lag 0 engine and trainer share one policy, so publishing moves no tensor. Otherwise each has its own."""
    tracers = {role: Tracer() for role in ROLES}
    pulses: dict[str, Callable[[], Awaitable[Pulse]]] = {
        f"{role} 0": partial(Local(tracer).call, Tracer.pulse) for role, tracer in tracers.items()
    }
    monitor, overlap = Monitor(config.run, pulses), config.run.max_lag > 0
    async with AsyncExitStack() as stack, monitor.watching():
        gpu = bool(plan.seats["env"][0].gpus)
        envs = await roles.start_envs(config, plan.shards, cpu_count(), gpu, tracers["env"], stack)
        spec, compute = envs[0].spec, Compute.detect(config.trainer.precision, gpu=bool(plan.seats["trainer"][0].gpus))
        with tracers["trainer"].span("start"):
            policy = roles.build_policy(config, spec, compute)
            trainer = tracers["trainer"].watch(config.trainer.build(config, policy, compute))
        if "image" not in spec.shapes and sum(parameter.numel() for parameter in policy.parameters()) < _SMALL:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        with tracers["engine"].span("start"):
            sampler = roles.build_policy(config, spec, compute) if overlap else policy
            engine = tracers["engine"].watch(config.engine.build(sampler, compute))
        yield Runtime(
            spec=spec,
            collectors=[
                Local(Collector(e, engine, s.slots, config.slots)) for e, s in zip(envs, plan.shards, strict=True)
            ],
            engines=[Local(engine)],
            trainers=[Local(trainer, ThreadPoolExecutor(1, "trainer") if overlap else None)],
            wrap=lambda value: lambda: value,
            transfer=lambda version: engine.load(trainer.weights() if overlap else (), version),
            monitor=monitor,
        )
