"""Making bfloat16 follow small updates.

Published weights lie on bfloat16's grid, and a step of 4e-6 is far below its spacing, so for dozens of steps none would
round to another value. So each float32 weight starts at a random place among the numbers that round to it. The model is
the same, and from then on its rounded weights follow the float32 ones on average.
"""

import zlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from triga import seeds
from triga.training import ranks, store

_FILE = "dithered"
_FURTHEST = 2**15 - 1
"""bfloat16 lacks the last 16 bits of a float32. A weight may move this many of float32's steps, and round as before."""
_ELEMENTS_AT_ONCE = 2**20


class Dither:
    """What moves each float32 weight to a random place among the numbers that round to the same bfloat16.

    A weight's place depends only on the seed, its tensor's name and its index there, whichever rank holds it.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._names: set[str] = set()

    @torch.no_grad()
    def spread(self, name: str, weights: Tensor, first_index: int = 0) -> None:
        """Move some float32 weights in place, if they were published in bfloat16. Zeros stay as they are.

        `first_index` is where they begin in the whole tensor, flattened.
        """
        runs = weights.view(-1).split(_ELEMENTS_AT_ONCE)
        if not (weights.any() and all(torch.equal(run, run.bfloat16().float()) for run in runs)):
            return
        self._names.add(name)
        key = int(seeds.key(self._seed, seeds.SeedStream.DITHER, zlib.crc32(name.encode())))
        for number, run in enumerate(runs):
            indices = first_index + number * _ELEMENTS_AT_ONCE + torch.arange(len(run), device=run.device)
            steps = seeds.key(key, indices) % (2 * _FURTHEST + 1) - _FURTHEST
            run.view(torch.int32).add_(steps.int() * ((run != 0) & run.isfinite()))

    def agree(self, names: Iterable[str]) -> None:
        """Learn which of these tensors any rank has spread. Every rank must call it."""
        names = sorted(names)
        counts = ranks.all_reduce_sum(torch.tensor([int(name in self._names) for name in names]))
        self._names = {name for name, count in zip(names, counts.tolist(), strict=True) if count}

    def save(self, folder: Path) -> None:
        if self._names and ranks.rank() == 0:
            store.write(folder / f"{_FILE}.safetensors", dict.fromkeys(sorted(self._names), torch.zeros(())))


def _dithered_in(checkpoint: Path) -> Collection[str]:
    return store.load(checkpoint, _FILE).keys() if store.exists(checkpoint, _FILE) else ()


@torch.no_grad()
def fill_as_run(targets: Mapping[str, Tensor], checkpoint: Path) -> None:
    """Fill an engine's tensors with a checkpoint's `WeightsAsRun`."""
    store.fill(targets, store.load(checkpoint, "policy"))
    for name in _dithered_in(checkpoint):
        targets[name].copy_(targets[name].bfloat16())


class WeightsAsRun(store.JoinedTensors):
    """A checkpoint's policy as it acted: its dithered tensors are rounded, so that no loader's precision matters."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(store.load(checkpoint, "policy"))
        self._dithered = _dithered_in(checkpoint)

    def __getitem__(self, name: str) -> Tensor:
        tensor = super().__getitem__(name)
        return tensor.bfloat16().float() if name in self._dithered else tensor
