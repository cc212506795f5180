"""Tensors on disk, written by any number of ranks and read by any other.

Each rank writes its own rows: `NAME.safetensors` if it holds them all, and otherwise `NAME.2-of-8.safetensors`. No
rank gathers a tensor. torch's distributed checkpoint does the same, but its index is a pickle, which can run code.
"""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from triga.results import files
from triga.training import ranks, sharding
from triga.weights import Layout, as_bytes, byte_sizes, check_fit, layout_of
from triga_envs import RunError

_TYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL", "uint8": "U8"}
_TYPES |= {f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)}


def write(path: Path, tensors: Mapping[str, Tensor], make: Callable[[str], Tensor] | None = None) -> None:
    """Write a safetensors file, one tensor at a time. The library's own writer first copies them all to the host.

    With `make`, which gives each value when it is due, `tensors` need only have the types and shapes.
    """

    def parts(name: str) -> list[Tensor]:
        # A copy even on the CPU: once NumPy has seen a tensor's memory, it can no longer be offloaded.
        return [make(name).to("cpu", tensors[name].dtype) if make else tensors[name].to("cpu", copy=True)]

    _write(path, layout_of(tensors), parts)


def write_joined(path: Path, pieces: Mapping[str, list[Tensor]]) -> None:
    """Write tensors that lie on the host, each as its runs of rows, without copying any."""
    whole = {name: torch.cat([part.to("meta") for part in parts]) for name, parts in pieces.items()}
    _write(path, layout_of(whole), pieces.__getitem__)


def _write(path: Path, layout: Layout, parts: Callable[[str], list[Tensor]]) -> None:
    bounds = itertools.pairwise(itertools.accumulate(byte_sizes(layout), initial=0))
    index = {
        name: {"dtype": _TYPES[str(dtype).removeprefix("torch.")], "shape": shape, "data_offsets": bound}
        for (name, dtype, shape), bound in zip(layout, bounds, strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **index}).encode()
    header += b" " * (-len(header) % 8)
    with files.writing(path), path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in index:
            for part in parts(name):
                file.write(as_bytes(part).numpy().data)
        file.flush()
        os.fsync(file.fileno())


def own_file(folder: Path, name: str, tensors: Mapping[str, Tensor], shards: int) -> dict[Path, dict[str, Tensor]]:
    """Return the file that this rank is to `write`, if any, with its contents.

    The first `shards` ranks hold one whole copy. Tensors that are not sharded go with the first.
    """
    if (rank := ranks.rank()) >= shards:
        return {}
    mine = {key: sharding.local(t) for key, t in tensors.items() if rank == 0 or sharding.is_sharded(t)}
    return {_files(folder, name, shards)[rank]: mine}


def save_part(folder: Path, name: str, tensors: Mapping[str, Tensor]) -> None:
    """Write this rank's file of a checkpoint.

    It holds other tensors than the earlier ranks', or further rows of theirs.
    """
    write(_files(folder, name, ranks.count())[ranks.rank()], tensors)


def exists(folder: Path, name: str) -> bool:
    return any(folder.glob(f"{name}.*safetensors"))


def load(folder: Path, name: str) -> dict[str, list[Tensor]]:
    """Return each tensor's runs of rows, in order. They are memory-mapped, and so not read until they are used."""
    part = next(folder.glob(f"{name}.*-of-*.safetensors"), None)
    pieces = defaultdict(list)
    with reading(folder):
        for path in _files(folder, name, int(part.stem.rpartition("-")[2]) if part else 1):
            for key, tensor in read(path).items():
                pieces[key].append(tensor)
    return dict(pieces)


def read(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


class JoinedTensors(Mapping[str, Tensor]):
    """What `load` gives, with each tensor put together when it is asked for."""

    def __init__(self, pieces: Mapping[str, list[Tensor]]) -> None:
        self._pieces = pieces

    def __getitem__(self, name: str) -> Tensor:
        first, *others = self._pieces[name]
        return torch.cat([first, *others]) if others else first

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)


def shapes(pieces: Mapping[str, list[Tensor]]) -> dict[str, tuple[int, ...]]:
    return {key: (sum(map(len, p)), *p[0].shape[1:]) if p[0].dim() else () for key, p in pieces.items()}


def fill(targets: Mapping[str, Tensor], pieces: Mapping[str, list[Tensor]]) -> None:
    check_fit(targets, shapes(pieces), complete=True)
    for key, target in targets.items():
        start = 0
        for piece in pieces[key]:
            sharding.put(target, piece, start)
            start += len(piece) if piece.dim() else 0


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"{folder} is damaged: {error}. Move it away to go on from the one before it.") from None


def _files(folder: Path, name: str, shards: int) -> list[Path]:
    parts = [f".{number}-of-{shards}" for number in range(1, shards + 1)] if shards > 1 else [""]
    return [folder / f"{name}{part}.safetensors" for part in parts]
