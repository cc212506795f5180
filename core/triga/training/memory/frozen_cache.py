"""The frozen layers' outputs for each decision, kept for later passes over a batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triga.device import upload
from triga.ragged import Column, Columns, Ragged


class _Row(NamedTuple):
    """One decision's part of a column."""

    values: Tensor
    ragged: bool


_Outputs = dict[str, _Row]
"""One decision's part of each column."""


class FrozenCache:
    """A cache of the frozen layers' outputs for each decision.

    It fills `device_bytes` of the device first, and then `host_bytes` of host memory. The rest is not kept.
    """

    def __init__(self, device: torch.device, device_bytes: float, host_bytes: float) -> None:
        self._device, self._device_bytes, self._host_bytes = device, device_bytes, host_bytes
        self._kept: dict[int, _Outputs] = {}

    def __contains__(self, decision: int) -> bool:
        return decision in self._kept

    def gather(self, decisions: Sequence[int], new: Sequence[int], computed: Columns) -> Columns:
        """Return the frozen layers' outputs for `decisions`, on the device.

        `computed` holds the outputs for `new`, the decisions that are not cached yet. They are cached if they fit.
        """
        fresh = dict(zip(new, _by_decision(computed), strict=True))
        for decision, outputs in fresh.items():
            self._keep(decision, outputs)
        chosen = [fresh[decision] if decision in fresh else self._kept[decision] for decision in decisions]
        return {name: self._column([outputs[name] for outputs in chosen]) for name in chosen[0]}

    def _keep(self, decision: int, outputs: _Outputs) -> None:
        nbytes = sum(row.values.nbytes for row in outputs.values())
        if nbytes <= self._device_bytes:
            self._device_bytes -= nbytes
            place = self._device
        elif nbytes <= self._host_bytes:
            self._host_bytes -= nbytes
            place = torch.device("cpu")
        else:
            return
        # A copy, because a view would keep its whole micro-batch alive.
        self._kept[decision] = {
            name: row._replace(values=row.values.to(place, copy=True)) for name, row in outputs.items()
        }

    def _column(self, rows: Sequence[_Row]) -> Column:
        """Join some decisions' cached rows into one column on the device.

        A ragged column's offsets are on the host, where its width can be found without waiting.
        """
        values = [upload(row.values, self._device) for row in rows]
        if rows[0].ragged:
            return Ragged.of(torch.cat(values), torch.tensor([len(row) for row in values]))
        return torch.stack(values)


def _by_decision(columns: Columns) -> Iterator[_Outputs]:
    split = {
        name: [_Row(row, True) for row in column.values.split(column.lengths.tolist())]
        if isinstance(column, Ragged)
        else [_Row(row, False) for row in column]
        for name, column in columns.items()
    }
    return (dict(zip(split, rows, strict=True)) for rows in zip(*split.values(), strict=True))
