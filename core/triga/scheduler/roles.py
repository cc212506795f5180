"""Starting each role's object. Both runtimes do it this way, in whichever process the role lives."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import torch

from triga.config import Allotment, Config
from triga.device import Compute, unmap
from triga.policy import Policy
from triga.scheduler.placement import Shard
from triga.trace import Tracer
from triga_envs import Env, Spec, UserError


async def start_envs(
    config: Config, shards: Sequence[Shard], cores: int, gpu: bool, tracer: Tracer, stack: AsyncExitStack
) -> list[Env]:
    """One environment for each of a worker's shards. `stack` closes them.

    They start before any model loads: they are where a mistyped task or data file shows, and they size the policy.
    """

    async def start(shard: Shard) -> Env:
        env = await config.env.start(config, Allotment(len(shard.slots), len(shards), cores, gpu))
        stack.push_async_callback(env.close)
        return tracer.watch(env)

    with tracer.span("start"):
        envs = await asyncio.gather(*map(start, shards))
    spec = envs[0].spec
    if not spec.expert and (config.algorithm.imitates or config.warmup.episodes):
        asked = f"algorithm={config.algorithm.name}" if config.algorithm.imitates else "warmup.episodes"
        fix = "" if config.algorithm.imitates else " Set warmup.episodes=0."
        raise UserError(f"{asked} needs demonstrations, but {spec.tasks[0]} has no expert to give them.{fix}")
    return envs


def build_policy(config: Config, spec: Spec, compute: Compute, *, hollow: bool = False) -> Policy:
    """The same initial weights in every worker. A `hollow` policy is for sharding: see `Policy.pretrained`."""
    torch.manual_seed(config.run.seed)
    if hollow:
        return config.policy.build(config, spec, replace(compute, device=torch.device("meta"))).eval()
    policy = config.policy.build(config, spec, compute).to(compute.device).eval()
    for parameter in policy.parameters():
        unmap(parameter)
    return policy
