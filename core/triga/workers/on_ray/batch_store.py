"""Keeping a collector's frames and tokens in its node's object store, from where any rank can read a few rows."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from torch import Tensor

from triga.batch import Batch
from triga.ragged import Column, Columns, Ragged, move
from triga.stored_inputs import LOGPROBS, Places, StoredInputs, Workload
from triga.weights import as_bytes
from triga.workers.on_ray.actor import WorkerContext, call_and_wait

_SMALL_ROW_BYTES = 128
"""A column with rows up to this size, such as a vector of readings, goes to every rank with the rewards."""


class _Bytes(NamedTuple):
    """A column as NumPy arrays, which a process on the same node maps without copying."""

    values: np.ndarray
    """[entries, the bytes of one]"""
    offsets: np.ndarray | None
    """Where each row begins among the entries, if the column is ragged."""
    dtype: torch.dtype
    entry_shape: tuple[int, ...]

    @classmethod
    def of(cls, column: Column) -> "_Bytes":
        values, offsets = (column.values, column.offsets.numpy()) if isinstance(column, Ragged) else (column, None)
        width = values.shape[1:].numel() * values.element_size()
        return cls(as_bytes(values).numpy().reshape(len(values), width), offsets, values.dtype, values.shape[1:])

    def rows(self, rows: np.ndarray) -> Column:
        if self.offsets is None:
            return self._tensor(self.values[rows])
        starts, ends = self.offsets[rows], self.offsets[rows + 1]
        entries = np.concatenate([self.values[start:end] for start, end in zip(starts, ends, strict=True)])
        return Ragged.of(self._tensor(entries), torch.from_numpy(ends - starts))

    def _tensor(self, entries: np.ndarray) -> Tensor:
        if not entries.size:
            return torch.empty(len(entries), *self.entry_shape, dtype=self.dtype)
        return torch.from_numpy(entries).view(self.dtype).view(len(entries), *self.entry_shape)


@dataclass(frozen=True)
class _StoredPart:
    reference: Any
    node: str
    owner: Any
    """The actor of the env worker that stored it."""

    def read(self, rows: Tensor, names: Sequence[str]) -> Callable[[], Columns]:
        """Ray moves only whole objects between nodes, so on another node the owner cuts the rows out."""
        if ray.get_runtime_context().get_node_id() == self.node:
            return lambda: _cut(self.reference, rows, names)
        return call_and_wait(self.owner, _cut_for_another_node, self.reference, rows, names)


def store(workload_of: Callable[[Columns], Workload], batch: Batch) -> Batch:
    """Store a batch's large columns, and return the rest of it, which is small enough to go through the runner."""
    inputs, batch = move(batch.inputs, "cpu"), batch.to(torch.device("cpu"))
    batch = replace(batch, actions=replace(batch.actions, values=None))
    if not inputs:
        return batch
    count = len(batch.decisions)
    small = {name: column for name, column in inputs.items() if _is_small(column)}
    large = {name: column for name, column in inputs.items() if name not in small}
    tokens = None
    if batch.tokens is not None:
        large[LOGPROBS] = Ragged(batch.tokens.logprob, batch.offsets("decision"))
        tokens = replace(batch.tokens, logprob=batch.tokens.logprob.new_empty(len(batch.tokens), 0), version=None)
    context = ray.get_runtime_context()
    reference = ray.put({name: _Bytes.of(column) for name, column in large.items()})
    part = _StoredPart(reference, context.get_node_id(), context.current_actor)
    places = Places(torch.zeros(count, dtype=torch.int64), torch.arange(count), workload_of(inputs))
    return replace(batch, tokens=tokens, inputs=StoredInputs([part], places, list(large), small))


def _is_small(column: Column) -> bool:
    return isinstance(column, Tensor) and column.nbytes <= _SMALL_ROW_BYTES * len(column)


def _cut(reference: Any, rows: Tensor, names: Sequence[str]) -> Columns:
    columns = reference.future().result()  # `ray.get` warns in an actor that has an event loop, even off its thread.
    return {name: columns[name].rows(rows.numpy()) for name in names}


async def _cut_for_another_node(context: WorkerContext, reference: Any, rows: Tensor, names: Sequence[str]) -> Columns:
    return await asyncio.to_thread(_cut, reference, rows, names)
