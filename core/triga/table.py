"""Typed tables: a dataclass whose fields are columns with the same number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from triga.device import upload


@dataclass(frozen=True)
class Table:
    """The base of the dataclasses whose fields are columns with the same number of rows.

    A field is a tensor, a dictionary of tensors, another table, or None. The first is always a tensor.
    """

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Tensor) -> Self:
        """Select rows, by index or by mask."""
        return _map(lambda column: column[rows], self)

    def to(self, device: torch.device | str) -> Self:
        return _map(lambda column: upload(column, device), self)

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        return _map(lambda *columns: torch.cat(columns), *tables)


def _map(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """Apply a function to the corresponding tensors of some tables."""
    if isinstance(first, Table):
        return type(first)(**_map(function, vars(first), *map(vars, others)))
    if isinstance(first, dict):
        return {name: _map(function, column, *(other[name] for other in others)) for name, column in first.items()}
    return None if first is None else function(first, *others)
