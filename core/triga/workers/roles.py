"""Starting each role's object. Both runtimes do it this way, in whichever process the role lives."""

import asyncio
import copy
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from triga import builders, capabilities, teacher
from triga.builders import EnvResources
from triga.cluster.placement import EnvShard
from triga.compilation.compiler import Compiler
from triga.config import Config
from triga.device import Compute, unmap
from triga.policy import Policy
from triga.results import exports
from triga.rollout.teacher import TeacherEngine
from triga.training import dither, store
from triga.workers import transfer
from triga.workers.trace import Tracer
from triga_envs import Env, Spec, UserError


async def start_envs(
    config: Config,
    shards: Sequence[EnvShard],
    cores: int,
    gpu: bool,
    tracer: Tracer,
    stack: AsyncExitStack,
    *,
    trains: bool,
) -> list[Env]:
    """Start one environment for each of a worker's shards. `stack` closes them.

    They start before any model loads: they are where a mistyped task or data file shows, and they size the policy.
    """

    async def start(shard: EnvShard) -> Env:
        env = await builders.env(config).start(EnvResources(len(shard.slots), len(shards), cores, gpu))
        stack.push_async_callback(env.close)
        return env if config.env.calls_policy else tracer.watch(env)  # A wait for a client has no deadline.

    with tracer.span("start"):
        envs = await asyncio.gather(*map(start, shards))
    if trains:  # An evaluation needs no expert, whatever trained its policy.
        _check_expert(config, envs[0])
    return envs


def _check_expert(config: Config, env: Env) -> None:
    algorithm, task = f"algorithm={config.algorithm.name}", env.spec.tasks[env.spec.task_without_expert]
    can_label = (env.spec.expert or config.env.calls_policy) and hasattr(env, "supervise")
    if config.collecting.labels == "expert" and not can_label:
        raise UserError(f"{algorithm} needs labels, but {task} has no expert to give them. Set teacher.path.")
    if config.collecting.expert_acts and not env.spec.expert:
        raise UserError(f"{algorithm} needs demonstrations, but {task} has no expert to give them.")
    if config.warmup.episodes and not env.spec.expert:
        raise UserError(
            f"warmup.episodes needs demonstrations, but {task} has no expert to give them. Set warmup.episodes=0."
        )


def build_policy(config: Config, spec: Spec, compute: Compute, *, meta_init: bool = False) -> Policy:
    """Build the policy, with the same initial weights in every worker. For `meta_init`, see `LoadsLazily`."""
    if meta_init:
        return _build(config, spec, compute, torch.device("meta"))
    return _moved(_build(config, spec, compute, compute.device), compute.device)


def build_engine_policy(config: Config, spec: Spec, compute: Compute) -> Policy:
    """Build a policy that no trainer shares. Under mixed precision it needs no float32 weights."""
    policy = _build(config, spec, compute, compute.device)
    for weight in capabilities.autocast_weights(policy):
        weight.data = weight.detach().to(compute.dtype)
    return _moved(policy, compute.device)


def load_trained(policy: Policy, folder: Path) -> None:
    """Fill a policy from a `policy.safetensors`, which may also hold parameters that do not train."""
    stored = store.load(folder, "policy")
    frozen = {name: weight for name, weight in policy.named_parameters() if name in stored}
    dither.fill_as_run(frozen | policy.tensors(), folder)


def build_teacher(config: Config, spec: Spec, compute: Compute) -> TeacherEngine:
    own, weights = teacher.settings(config)
    if config.reward_model:
        policy = build_engine_policy(own, spec, compute)
    else:
        with teacher.naming_teacher_keys():
            builders.policy(config).check_teacher(own.policy)
            policy = build_engine_policy(own, spec, compute)
            if weights:
                load_trained(policy, weights)
        if trained_on := exports.read_spec(Path(str(config.teacher.path)).expanduser()):
            transfer.check(trained_on, spec, own)
    return TeacherEngine(own.engine, policy.requires_grad_(False), compute, config.teacher.microbatch_tokens)


def policy_beside_trainer(policy: Policy, compute: Compute) -> Policy:
    """Return the policy for an engine that takes turns with the trainer of `policy`, in its process.

    That is the policy itself, unless its CUDA graphs would round the float32 weights again at every replay. Then it
    is a copy with those in 16 bits, which shares the frozen ones.
    """
    trained = [weight for weight in capabilities.autocast_weights(policy) if weight.requires_grad]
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
