"""Inputs that are made up before there is any data: the largest that a run can meet, and a few short ones."""

import logging
import math

import torch

from triga import capabilities
from triga.config import Config
from triga.policy import Policy
from triga.ragged import Column, Columns, Ragged, take
from triga_envs import Spec

_MOST_DECISIONS = 2**16


def longest_inputs(spec: Spec, policy: Policy, device: torch.device, count: int) -> Columns:
    """Make this many of the longest decisions, all different, as `Policy.score` takes them."""
    lengths = {name: spec.longest.get(name, 1) for name, shape in spec.shapes.items() if not shape}
    output_tokens = policy.max_tokens
    if capabilities.packs_prefixes(policy):
        # A group's observation is packed once, so a micro-batch is nearly all output tokens, which take more memory.
        output_tokens += sum(lengths.values()) - len(lengths)
        lengths = {}
    generator = torch.Generator().manual_seed(0)

    def column(shape: tuple[int, ...], tokens: int) -> Column:
        return torch.zeros(count, *shape) if shape else _texts(count, tokens, generator)

    obs = {name: column(shape, lengths.get(name, 1)) for name, shape in spec.shapes.items()}
    chunks = column(spec.action_shape and (spec.chunk, *spec.action_shape), output_tokens)
    return _encoded(policy, device, obs, chunks)


def short_inputs(spec: Spec, policy: Policy, device: torch.device, count: int, tokens: int) -> Columns:
    """Make decisions whose texts are `tokens` long. The first two have one observation, as in a group."""
    generator, distinct = torch.Generator().manual_seed(0), count - 1

    def column(name: str, shape: tuple[int, ...]) -> Column:
        if not shape:
            return _texts(distinct, tokens, generator)
        if name.endswith("image"):
            return torch.randint(256, (distinct, *shape), generator=generator, dtype=torch.uint8)
        # A single 1 among zeros suits nearly any observation, even one that stands for a choice.
        return torch.eye(distinct, math.prod(shape)).view(distinct, *shape)

    obs = take({name: column(name, shape) for name, shape in spec.shapes.items()}, torch.tensor([0, *range(distinct)]))
    if not spec.action_shape:
        return _encoded(policy, device, obs, _texts(count, min(tokens, policy.max_tokens), generator))
    chunks = torch.full((count, spec.chunk, *spec.action_shape), 0.0 if any(spec.choices) else 0.5)
    return _encoded(policy, device, obs, chunks)


def _texts(count: int, tokens: int, generator: torch.Generator) -> Ragged:
    """They are both printable bytes and the ids of any vocabulary."""
    return Ragged.of(torch.randint(32, 96, (count * tokens,), generator=generator), torch.full((count,), tokens))


def _encoded(policy: Policy, device: torch.device, obs: Columns, chunks: Column) -> Columns:
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # A made-up text may be too long, which the user cannot mend.
    try:
        made = policy.encode(policy.to_device(obs, device), chunks.to(device)).inputs
    finally:
        logging.disable(disabled)
    return policy.to_device(made, policy.scoring_device(device))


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
