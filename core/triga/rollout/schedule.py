"""Which episodes to run: pure functions from an episode's number to its task and seeds.

Each returns a table with number, group, task, seed (the environment's) and key (the policy's).
"""

import math
from collections.abc import Sequence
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
    group, key = numbers // group_size, (run_seed, stream, 0) if shuffle else None
    if spec.mixture:
        part, draw = _interleaved([weight for _, weight in spec.mixture], group)
        task = torch.zeros_like(group)
        for index in part.unique().tolist():
            task[part == index] = _drawn(spec.mixture[index][0], draw[part == index], key and (*key, index))
    else:
        task = _drawn(spec.train, group, key, multiple)
    return {
        "number": numbers,
        "group": group,
        "task": task,
        "seed": HELD_OUT + seeds.key(run_seed, stream, 1, group) % (2**31 - HELD_OUT),
        "key": seeds.key(run_seed, stream, 2, numbers),
    }


def _drawn(tasks: range, draws: Tensor, key: tuple[int, ...] | None, multiple: int = 1) -> Tensor:
    """Return the task of each draw, in passes over the tasks. With a `key`, each pass has an order of its own."""
    length = len(tasks) // multiple * multiple
    if key is None:
        return tasks.start + draws % length
    epochs, epoch = (draws // length).unique(return_inverse=True)
    return tasks.start + _orders(key, tuple(epochs.tolist()), len(tasks)).to(draws.device)[epoch, draws % length]


@lru_cache(maxsize=16)
def _orders(key: tuple[int, ...], epochs: tuple[int, ...], tasks: int) -> Tensor:
    """Return [epochs, tasks], each epoch's shuffle. It is kept, since millions of tasks take a while to shuffle."""
    return seeds.permutations(seeds.key(*key, torch.tensor(epochs, dtype=torch.int64)), tasks)


def _interleaved(weights: Sequence[float], groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the part of a mixture that each group is from, and how many groups that part has given before it.

    A part's draw k is due at the time (k + 1/2) / its share, and the groups take all draws in the order of their times.
    So weights of 3 and 1 give the parts 0 0 1 0 0 0 1 0, and each batch has the shares to within a group or two.
    """
    shares = [weight / sum(weights) for weight in weights]
    start, stop = max(0, int(groups.min()) - len(shares)), int(groups.max()) + len(shares) + 1
    draws = [torch.arange(math.floor(start * share + 0.5), math.floor(stop * share + 0.5)) for share in shares]
    earlier = sum(math.floor(start * share + 0.5) for share in shares)
    times = torch.cat([(own.double() + 0.5) / share for own, share in zip(draws, shares, strict=True)])
    chosen = times.round(decimals=4).argsort(stable=True)[groups.cpu() - earlier]
    parts = torch.repeat_interleave(torch.tensor([*map(len, draws)]))
    return parts[chosen].to(groups.device), torch.cat(draws)[chosen].to(groups.device)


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
