"""Which episodes to run: pure functions from an episode's number to its task and seeds.

Each returns a table with number, group, task, seed (the environment's) and key (the policy's).
"""

from functools import lru_cache

import torch
from torch import Tensor

from triga import seeds
from triga.ragged import Columns
from triga.seeds import SeedStream
from triga_envs import Spec
from triga_envs.protocol import HELD_OUT


def training_episodes(
    spec: Spec,
    run_seed: int,
    group_size: int,
    numbers: Tensor,
    stream: SeedStream = SeedStream.TRAIN,
    *,
    shuffle: bool = True,
    multiple: int = 1,
) -> Columns:
    """Return the training episodes with these numbers.

    A group shares its task and its seed. Each epoch takes as many of the tasks as make a `multiple`.
    """
    group, length = numbers // group_size, len(spec.train) // multiple * multiple
    epochs, epoch = (group // length).unique(return_inverse=True)
    orders = _orders(run_seed, stream, tuple(epochs.tolist()), len(spec.train)).to(numbers.device)
    return {
        "number": numbers,
        "group": group,
        "task": spec.train.start + (orders[epoch, group % length] if shuffle else group % length),
        "seed": HELD_OUT + seeds.key(run_seed, stream, 1, group) % (2**31 - HELD_OUT),
        "key": seeds.key(run_seed, stream, 2, numbers),
    }


@lru_cache(maxsize=1)
def _orders(run_seed: int, stream: SeedStream, epochs: tuple[int, ...], tasks: int) -> Tensor:
    """Return [epochs, tasks], each epoch's shuffle. It is kept, since millions of tasks take a while to shuffle."""
    return seeds.permutations(seeds.key(run_seed, stream, 0, torch.tensor(epochs, dtype=torch.int64)), tasks)


def evaluation_episodes(spec: Spec, count: int, samples: int = 1) -> Columns:
    """Return an evaluation's episodes, task by task, with seeds from 0. The list is the same for every step and run.

    The held-out tasks share `count` evenly, and a shorter list is part of a longer one. Each episode is there
    `samples` times in a row, with another key for the policy.
    """
    numbers = torch.arange(count * samples)
    drawn = (torch.arange(count) % len(spec.eval)).argsort(stable=True).repeat_interleave(samples)
    return {
        "number": numbers,
        "group": numbers,
        "task": spec.eval.start + drawn % len(spec.eval),
        "seed": drawn // len(spec.eval),
        "key": seeds.key(numbers % samples, SeedStream.EVAL, 2, drawn),
    }
