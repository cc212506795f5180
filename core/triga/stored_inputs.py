"""A batch's frames and tokens, while they still lie with the collectors. A trainer's rank fetches only its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from triga.ragged import Columns, concat, take
from triga.table import Table

LOGPROBS = "sampler's logprobs"
"""The name under which the sampler's log-probs are stored beside the inputs, as a row for each decision."""


@dataclass(frozen=True)
class Workload(Table):
    """What it takes to divide decisions among ranks without reading them. Both columns are [decisions]."""

    cost: Tensor
    """The work that a decision adds, if the one before it is on the same rank."""
    continues: Tensor
    """Whether it is scored in one sequence with the decision before it."""


class Part(Protocol):
    """The large columns of one collector's batch."""

    def read(self, rows: Tensor, names: Sequence[str]) -> Callable[[], Columns]:
        """Begin to fetch some rows of some columns, and return a function that waits for them."""
        ...


@dataclass(frozen=True)
class Places(Table):
    """Where each decision lies."""

    part: Tensor
    row: Tensor
    workload: Workload


@dataclass(eq=False)
class StoredInputs(Mapping[str, Any]):
    """A batch's inputs, whose large columns still lie with the collectors.

    Reading a column by its name fetches the whole of it, so a policy that does so still works.
    """

    parts: Sequence[Part]
    places: Places
    stored_names: Sequence[str]
    at_hand: Columns
    """The columns that are in this process: the small ones, and any that have been read whole."""
    fetched_bytes: list[int] = field(default_factory=list)
    """The size of each fetch so far. Selections share the list."""

    @staticmethod
    def concat(tables: Sequence["StoredInputs"]) -> "StoredInputs":
        parts: list[Part] = []
        places = []
        for table in tables:
            places.append(replace(table.places, part=table.places.part + len(parts)))
            parts += table.parts
        return StoredInputs(
            parts, Places.concat(places), tables[0].stored_names, concat(each.at_hand for each in tables)
        )

    def select(self, decisions: Tensor) -> "StoredInputs":
        return replace(self, places=self.places[decisions], at_hand=take(self.at_hand, decisions))

    def fetch(self, decisions: Tensor) -> tuple[Columns, Tensor | None]:
        """Return these decisions' inputs, and their tokens' log-probs if a sampler drew them."""
        fetched = self._read(decisions, [name for name in self.stored_names if name not in self.at_hand])
        logprobs = fetched.pop(LOGPROBS).values if LOGPROBS in fetched else None
        return take(self.at_hand, decisions) | fetched, logprobs

    def __getitem__(self, name: str) -> Any:
        if name not in self.at_hand and name in self:
            self.at_hand |= self._read(torch.arange(len(self.places)), [name])
        return self.at_hand[name]

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return (name for name in dict.fromkeys([*self.at_hand, *self.stored_names]) if name != LOGPROBS)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _read(self, decisions: Tensor, names: Sequence[str]) -> Columns:
        """Ask all the parts at once, and put what they give in the order of `decisions`."""
        if not names:
            return {}
        by_part, order = self.places.part[decisions].sort(stable=True)
        parts, counts = by_part.unique_consecutive(return_counts=True)
        rows = self.places.row[decisions][order].split(counts.tolist())
        arrivals = [self.parts[part].read(own, names) for part, own in zip(parts.tolist(), rows, strict=True)]
        columns = concat(arrive() for arrive in arrivals) if arrivals[1:] else arrivals[0]()
        self.fetched_bytes.append(sum(column.nbytes for column in columns.values()))
        return columns if order.equal(torch.arange(len(order))) else take(columns, order.argsort())
