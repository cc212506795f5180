"""The largest micro-batches that a run can meet, made up before there is any data."""

import math

import torch

from triga.config import Config
from triga.policy import Policy
from triga.ragged import Column, Columns, Ragged
from triga_envs import Spec

_MOST_DECISIONS = 2**16


def longest_inputs(spec: Spec, policy: Policy, device: torch.device, count: int) -> Columns:
    """Make this many of the longest decisions, all different, as `Policy.score` takes them."""
    generator = torch.Generator().manual_seed(0)

    def column(shape: tuple[int, ...], longest: int) -> Column:
        if shape:
            return torch.zeros(count, *shape)
        # Both printable bytes and the ids of any vocabulary.
        return Ragged.of(torch.randint(32, 96, (count * longest,), generator=generator), torch.full((count,), longest))

    lengths = {name: spec.longest.get(name, 1) for name, shape in spec.shapes.items() if not shape}
    output_tokens = policy.max_tokens
    if policy.shares_groups and policy.compiler.enabled:
        # A group's observation is packed once, so a micro-batch is nearly all output tokens, which take more memory.
        output_tokens += sum(lengths.values()) - len(lengths)
        lengths = {}
    obs = {name: column(shape, lengths.get(name, 1)) for name, shape in spec.shapes.items()}
    chunks = column(spec.action_shape and (spec.chunk, *spec.action_shape), output_tokens)
    made = policy.encode(policy.to_device(obs, device), chunks.to(device)).inputs
    return policy.to_device(made, torch.device("cpu") if policy.scores_from_host else device)


def most_decisions(config: Config, spec: Spec, replicas: int) -> int:
    """Return the most decisions that one replica can get in an update."""
    limits = [_MOST_DECISIONS * replicas]
    if config.optim.minibatch_decisions:
        limits.append(config.optim.minibatch_decisions)
    if config.rollout.horizon:
        limits.append(config.slots * math.ceil(config.rollout.horizon / spec.chunk))
    elif spec.max_decisions:
        limits.append(config.rollout.groups * config.rollout.group_size * spec.max_decisions)
    return math.ceil(min(limits) / replicas)
