"""Starting each role's object. Both runtimes do it this way, in whichever process the role lives."""

import asyncio
import copy
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import torch
from torch import nn

from triga import builders
from triga.builders import EnvResources
from triga.cluster.placement import EnvShard
from triga.config import Config
from triga.device import Compute, unmap
from triga.policy import Policy
from triga.runtime.trace import Tracer
from triga.tuning.compiler import Compiler
from triga_envs import Env, Spec, UserError


async def start_envs(
    config: Config, shards: Sequence[EnvShard], cores: int, gpu: bool, tracer: Tracer, stack: AsyncExitStack
) -> list[Env]:
    """Start one environment for each of a worker's shards. `stack` closes them.

    They start before any model loads: they are where a mistyped task or data file shows, and they size the policy.
    """

    async def start(shard: EnvShard) -> Env:
        env = await builders.env(config).start(EnvResources(len(shard.slots), len(shards), cores, gpu))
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


def build_policy(config: Config, spec: Spec, compute: Compute, *, meta_init: bool = False) -> Policy:
    """Build the policy, with the same initial weights in every worker. For `meta_init`, see `Policy.pretrained`."""
    if meta_init:
        return _build(config, spec, compute, torch.device("meta"))
    return _moved(_build(config, spec, compute, compute.device), compute.device)


def build_engine_policy(config: Config, spec: Spec, compute: Compute) -> Policy:
    """Build a policy that no trainer shares. Under mixed precision it needs no float32 weights."""
    policy = _build(config, spec, compute, compute.device)
    for weight in policy.autocast_weights():
        weight.data = weight.detach().to(compute.dtype)
    return _moved(policy, compute.device)


def policy_beside_trainer(policy: Policy, compute: Compute) -> Policy:
    """Return the policy for an engine that takes turns with the trainer of `policy`, in its process.

    That is the policy itself, unless its CUDA graphs would round the float32 weights again at every replay. Then it
    is a copy with those in 16 bits, which shares the frozen ones.
    """
    trained = [weight for weight in policy.autocast_weights() if weight.requires_grad]
    if not (policy.compiler.enabled and trained and compute.dtype != torch.float32):
        return policy
    substitutes = {id(weight): weight for weight in policy.parameters() if not weight.requires_grad}
    substitutes |= {id(weight): nn.Parameter(weight.detach().to(compute.dtype)) for weight in trained}
    return copy.deepcopy(policy, substitutes)


def _build(config: Config, spec: Spec, compute: Compute, device: torch.device) -> Policy:
    torch.manual_seed(config.run.seed)
    policy = builders.policy(config).build(spec, replace(compute, device=device)).eval()
    if config.policy.compile or (config.policy.compile is None and compute.device.type == "cuda"):
        policy.use_compiler(Compiler(enabled=True))
    return policy


def _moved(policy: Policy, device: torch.device) -> Policy:
    for parameter in policy.to(device).parameters():
        unmap(parameter)
    return policy
