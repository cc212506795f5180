"""What a checkpoint holds: the trainer's files, the episodes in flight, and how far the schedule has come."""

import asyncio
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from triga.ragged import Columns, Ragged, concat, size
from triga.results import exports
from triga.results.folder import RunFolder, read_state, write_state
from triga.rollout.collector import Collector, State
from triga.rollout.engine import Engine
from triga.runner.group_queue import Cursor
from triga.training import store
from triga.training.protocol import Trainer
from triga.workers.runtime import Runtime
from triga.workers.stopping import protected_task
from triga_envs import Spec


@dataclass(frozen=True)
class Position:
    """How far a run has come. Whatever was collected ahead of it is run again on resume."""

    step: int
    """The last training step whose updates have finished."""
    cursor: Cursor = field(default_factory=Cursor)
    """The groups that had been drawn from the schedule, as that step took its own."""
    states: Sequence[State] = ()
    """Each collector's episodes in flight, as that step's batch left them."""
    evaluation_due: bool = False
    """Whether that step is to be evaluated, and has not been yet."""


class Saver:
    """What writes one checkpoint at a time, in the background.

    A checkpoint gets its name once it is whole, and else is removed.
    """

    def __init__(self, folder: RunFolder, runtime: Runtime) -> None:
        self._folder, self._runtime = folder, runtime
        self.pending: asyncio.Task[None] | None = None

    async def start(self, position: Position) -> None:
        """Return once the trainer has begun."""
        began = asyncio.Event()
        self.pending = protected_task(self._save(position, began))
        self.pending.add_done_callback(lambda _: began.set())
        await began.wait()

    async def finish(self) -> None:
        if self.pending:
            await asyncio.shield(self.pending)
            self.pending = None

    async def _save(self, position: Position, began: asyncio.Event) -> None:
        with self._runtime.monitor.tracer.span("save"):
            partial = self._folder.make_partial(position.step)
            try:
                await self._runtime.on_trainers_without_waking(Trainer.start_saving, partial.resolve())
                began.set()
                await save(self._runtime, partial, position)
                await asyncio.to_thread(self._folder.commit, partial, position.step)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


async def save(runtime: Runtime, folder: Path, position: Position) -> None:
    """Wait for the files that the trainer has begun, and add the others."""
    written = await asyncio.gather(*(trainer.call(_saved) for trainer in runtime.trainers), return_exceptions=True)
    for failure in filter(None, written):  # Only now has every rank stopped writing.
        raise failure
    slots, history = concat(slots for slots, _ in position.states), concat(history for _, history in position.states)
    episodes = _flatten("slots", slots) | _flatten("trail", history)
    await asyncio.to_thread(store.write, folder / "episodes.safetensors", episodes)
    write_state(
        folder,
        step=position.step,
        issued=position.cursor.issued,
        open_groups=list(position.cursor.open),
        evaluation_due=position.evaluation_due,
        spec=exports.spec_to_json(runtime.spec),
    )


async def _saved(trainer: Trainer) -> None:
    await asyncio.wrap_future(trainer.saving)


async def restore_engines(runtime: Runtime, folder: Path) -> None:
    """Give the engines a checkpoint's policy, without a trainer."""
    step = read_state(folder)["step"]
    await asyncio.gather(*(engine.call(Engine.restore, folder.resolve(), step) for engine in runtime.engines))


async def restore(runtime: Runtime, folder: Path, total_slots: int) -> Position:
    """Load a checkpoint and publish its weights."""
    state = read_state(folder)
    await runtime.on_trainers(Trainer.restore, folder.resolve(), resume=True)
    if tensors := _episodes(folder):
        slots, history = _unflatten("slots", tensors), _unflatten("trail", tensors)
        chunk_shape = (runtime.spec.chunk, *runtime.spec.action_shape)
        other_chunks = isinstance(history.get("chunk"), Tensor) and history["chunk"].shape[1:] != chunk_shape
        if size(slots) != total_slots or other_chunks:
            slots, history = _fresh_slots(slots, total_slots), {}
        indices = range(len(runtime.collectors))
        await asyncio.gather(*(runtime.on_collector(index, Collector.restore, slots, history) for index in indices))
    await runtime.publish(state["step"])
    return Position(state["step"], Cursor(state["issued"], tuple(state["open_groups"])))


def _fresh_slots(slots: Columns, total_slots: int) -> Columns:
    """Give each slot an episode that has not been run. Slot s runs those whose numbers leave the remainder s.

    If 3 slots were at episodes 6, 4 and 8, then 5 slots go on with 10, 11, 12, 13 and 14.
    """
    rounds = math.ceil((int(slots["number"].max()) + 1) / total_slots)
    return {"number": rounds * total_slots + torch.arange(total_slots)}


def spec(folder: Path) -> Spec | None:
    """Return the outline of the environment that the policy was built for, if the checkpoint has one."""
    stored_spec = read_state(folder)["spec"]
    return exports.spec_from_json(stored_spec) if stored_spec else None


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
