"""The largest micro-batch that a run can meet, made up before there is any data."""

import math

import torch

from triga.config import Config
from triga.policy import Policy
from triga.ragged import Column, Columns, Ragged, move
from triga_envs import Spec


def largest_inputs(config: Config, spec: Spec, policy: Policy, device: torch.device, replicas: int = 1) -> Columns:
    """The longest decisions, all different, and as many as the budget or the batch allows."""
    generator = torch.Generator().manual_seed(0)

    def column(rows: int, shape: tuple[int, ...], longest: int) -> Column:
        if shape:
            return torch.zeros(rows, *shape)
        # Both printable bytes and the ids of any vocabulary.
        return Ragged.of(torch.randint(32, 96, (rows * longest,), generator=generator), torch.full((rows,), longest))

    def inputs(rows: int) -> Columns:
        obs = {name: column(rows, shape, spec.longest.get(name, 1)) for name, shape in spec.shapes.items()}
        chunks = column(rows, spec.action_shape and (spec.chunk, *spec.action_shape), policy.max_tokens)
        made = policy.encode(move(obs, device), chunks.to(device)).inputs
        return move(made, "cpu") if policy.scores_from_host else made

    limits = [config.trainer.microbatch_tokens // int(torch.as_tensor(policy.cost(inputs(1))).max())]
    if config.optim.minibatch_decisions:
        limits.append(math.ceil(config.optim.minibatch_decisions / replicas))
    if spec.max_decisions and not config.rollout.horizon:
        limits.append(math.ceil(config.rollout.groups * config.rollout.group_size * spec.max_decisions / replicas))
    return inputs(max(1, min(limits)))
