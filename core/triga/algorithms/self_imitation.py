"""Reusing a step's best episodes as demonstrations.

A policy gradient nudges the noise that a policy added. Imitation also takes up whichever way a flow chose to act, which
that noise does not cover, and it makes many updates from each success.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from triga.batch import Batch, EpisodeTable
from triga.policy import Policy


def best_episodes(episodes: EpisodeTable, share: float) -> Tensor:
    """Return the indices of the successes among each task's best `share`: by return, and then by being short."""
    order = episodes.length.argsort(stable=True)
    order = order[episodes.total_reward[order].argsort(descending=True, stable=True)]
    chosen = []
    for task in episodes.task.unique():
        own = order[episodes.task[order] == task]
        chosen.append(own[episodes.success[own]][: math.ceil(share * len(own))])
    return torch.cat(chosen).sort().values


def as_demonstrations(batch: Batch, policy: Policy) -> Batch:
    """Turn sampled episodes into demonstrations of the actions that ran. The last fills a chunk that was cut short."""
    batch = batch.fetched()
    assert batch.actions.values is not None and isinstance(batch.inputs, dict)
    counts = batch.decisions.num_actions[:, None]
    chunk = policy.max_tokens // int(batch.actions.num_tokens[0])
    places = torch.arange(chunk, device=counts.device).minimum(counts - 1)
    chunks = batch.actions.values[batch.offsets("decision", "action")[:-1, None] + places]
    return replace(batch, tokens=None, inputs=policy.inputs_to_imitate(batch.inputs, chunks))
