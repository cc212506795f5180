"""Which episodes to run: pure functions from an episode's number to its task and seeds.

Each returns a table with number, group, task, seed (the environment's) and key (the policy's).
"""

import torch
from torch import Tensor

from triga import seeds
from triga.ragged import Columns
from triga.seeds import Stream
from triga_envs import Spec

_HELD_OUT = 2**24
"""Environment seeds below this belong to evaluation."""


def training_episodes(
    spec: Spec, run_seed: int, group_size: int, numbers: Tensor, stream: Stream = Stream.TRAIN
) -> Columns:
    """Groups go through the training tasks in a new order each epoch. A group's members share task and seed."""
    group = numbers // group_size
    epochs, epoch = (group // len(spec.train)).unique(return_inverse=True)
    orders = seeds.permutations(seeds.key(run_seed, stream, 0, epochs), len(spec.train))
    return {
        "number": numbers,
        "group": group,
        "task": spec.train.start + orders[epoch, group % len(spec.train)],
        "seed": _HELD_OUT + seeds.key(run_seed, stream, 1, group) % (2**31 - _HELD_OUT),
        "key": seeds.key(run_seed, stream, 2, numbers),
    }


def evaluation_episodes(spec: Spec, count: int) -> Columns:
    """A fixed list, the same for every step and every `run.seed`. It cycles through the held-out tasks."""
    numbers = torch.arange(count)
    return {
        "number": numbers,
        "group": numbers,
        "task": spec.eval.start + numbers % len(spec.eval),
        "seed": numbers,
        "key": seeds.key(0, Stream.EVAL, 2, numbers),
    }
