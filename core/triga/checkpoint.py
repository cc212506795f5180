"""What a checkpoint holds: the trainer's files, the episodes in flight, and how far the schedule has come."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from triga.collector import Collector
from triga.folder import read_versioned
from triga.ragged import Columns, Ragged, concat
from triga.runtime import Runtime
from triga_envs import RunError

FORMAT = 1


async def save(runtime: Runtime, folder: Path, step: int, issued: int) -> None:
    await runtime.on_trainers(lambda trainer: trainer.save(folder))
    slots, trail = map(concat, zip(*await runtime.on_collectors(Collector.state), strict=True))
    save_file(_flatten("slots", slots) | _flatten("trail", trail), folder / "episodes.safetensors")
    (folder / "state.json").write_text(json.dumps({"format": FORMAT, "step": step, "issued": issued}) + "\n")


async def restore(runtime: Runtime, folder: Path, *, resume: bool = True) -> int:
    """Load a checkpoint and publish its weights. Returns the number of groups issued before it.

    Without `resume`, only the policy's weights are loaded.
    """
    state = read_versioned(folder / "state.json", FORMAT)
    try:
        await runtime.on_trainers(lambda trainer: trainer.restore(folder, resume=resume))
        tensors = load_file(folder / "episodes.safetensors")
    except (OSError, SafetensorError) as error:
        raise RunError(f"{folder} is damaged: {error}. Move it away to go on from the one before it.") from None
    if resume:
        slots, trail = _unflatten("slots", tensors), _unflatten("trail", tensors)
        await runtime.on_collectors(lambda collector: collector.restore(slots, trail))
    await runtime.publish(state["step"])
    return state["issued"]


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
