"""What a checkpoint holds: the trainer's files, the episodes in flight, and how far the schedule has come."""

import asyncio
import json
from collections.abc import Sequence
from operator import methodcaller
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from triga import exports
from triga.collector import State
from triga.folder import read_versioned
from triga.ragged import Columns, Ragged, concat
from triga.runtime import Parcel, Runtime
from triga.training import store
from triga_envs import Spec

FORMAT = 1


async def save(runtime: Runtime, folder: Path, step: int, issued: int, states: Sequence[Parcel[State]]) -> None:
    """`issued` and `states` are as the step's own batch left them. Batches collected ahead are redone on resume."""
    await runtime.on_trainers(methodcaller("save", folder.resolve()))
    fetched = await asyncio.to_thread(lambda: [state() for state in states])
    slots, trail = concat(slots for slots, _ in fetched), concat(trail for _, trail in fetched)
    store.write(folder / "episodes.safetensors", _flatten("slots", slots) | _flatten("trail", trail))
    state = {"format": FORMAT, "step": step, "issued": issued, "spec": exports.outline(runtime.spec)}
    (folder / "state.json").write_text(json.dumps(state) + "\n")


async def restore(runtime: Runtime, folder: Path, *, resume: bool = True) -> int:
    """Load a checkpoint and publish its weights. Returns the number of groups issued before it.

    Without `resume`, only the policy's weights are loaded.
    """
    state = read_versioned(folder / "state.json", FORMAT)
    await runtime.on_trainers(methodcaller("restore", folder.resolve(), resume=resume))
    if tensors := _episodes(folder) if resume else {}:
        slots, trail = _unflatten("slots", tensors), _unflatten("trail", tensors)
        await runtime.on_collectors([lambda collector: collector.restore(slots, trail)] * len(runtime.collectors))
    await runtime.publish(state["step"])
    return state["issued"]


def spec(folder: Path) -> Spec | None:
    """The outline of the environment that the policy was built for, if the checkpoint has one."""
    outline = read_versioned(folder / "state.json", FORMAT).get("spec")
    return exports.spec_of(outline) if outline else None


def _episodes(folder: Path) -> dict[str, Tensor]:
    with store.reading(folder):
        return load_file(folder / "episodes.safetensors")


def _flatten(prefix: str, table: Columns) -> dict[str, Tensor]:
    tensors = {}
    for name, column in table.items():
        if isinstance(column, Ragged):
            tensors[f"{prefix}/{name}/offsets"], column = column.offsets, column.values
        tensors[f"{prefix}/{name}"] = column
    return tensors


def _unflatten(prefix: str, tensors: dict[str, Tensor]) -> Columns:
    table: Columns = {}
    for key, values in tensors.items():
        if key.rpartition("/")[0] == prefix:
            offsets = tensors.get(f"{key}/offsets")
            table[key.removeprefix(f"{prefix}/")] = values if offsets is None else Ragged(values, offsets)
    return table
