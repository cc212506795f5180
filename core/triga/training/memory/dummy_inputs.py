"""Inputs that are made up before there is any data: the largest that a run can meet, and a few short ones."""

import math

import torch

from triga.config import Config
from triga.policy import Policy
from triga.ragged import Column, Columns, Ragged, size, take
from triga_envs import Spec

_MOST_DECISIONS = 2**16


def longest_inputs(spec: Spec, policy: Policy, device: torch.device, count: int) -> Columns:
    """Make this many of the longest decisions, all different, as `Policy.score` takes them."""
    lengths = {name: spec.longest.get(name, 1) for name, shape in spec.shapes.items() if not shape}
    output_tokens = policy.max_tokens
    if policy.packs_prefixes:
        # A group's observation is packed once, so a micro-batch is nearly all output tokens, which take more memory.
        output_tokens += sum(lengths.values()) - len(lengths)
        lengths = {}
    generator = torch.Generator().manual_seed(0)
    obs = {name: _column(name, shape, count, lengths.get(name, 1), generator) for name, shape in spec.shapes.items()}
    return _encoded(spec, policy, device, obs, output_tokens)


def short_inputs(spec: Spec, policy: Policy, device: torch.device, count: int, tokens: int) -> Columns:
    return _encoded(spec, policy, device, observations(spec, count, tokens, 0), min(tokens, policy.max_tokens))


def observations(spec: Spec, count: int, tokens: int, seed: int) -> Columns:
    """Make random observations. The first two are the same, as in a group. Each text is `tokens` long."""
    generator = torch.Generator().manual_seed(seed)
    distinct = {name: _column(name, shape, count - 1, tokens, generator) for name, shape in spec.shapes.items()}
    return take(distinct, torch.tensor([0, *range(count - 1)]))


def _column(name: str, shape: tuple[int, ...], count: int, tokens: int, generator: torch.Generator) -> Column:
    if not shape:  # Both printable bytes and the ids of any vocabulary.
        return Ragged.of(torch.randint(32, 96, (count * tokens,), generator=generator), torch.full((count,), tokens))
    if name.endswith("image"):
        return torch.randint(256, (count, *shape), generator=generator, dtype=torch.uint8)
    return torch.rand(count, *shape, generator=generator) - 0.5


def _encoded(spec: Spec, policy: Policy, device: torch.device, obs: Columns, output_tokens: int) -> Columns:
    count, generator = size(obs), torch.Generator().manual_seed(1)
    if spec.action_shape:
        chunks: Column = torch.zeros(count, spec.chunk, *spec.action_shape)
    else:
        chunks = _column("completion", (), count, output_tokens, generator)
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
