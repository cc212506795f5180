"""The one batch type: episodes, which hold decisions, which hold actions, which hold tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triga.ragged import Columns, concat, members, move, offsets_of, size, take

LEVELS = ("episode", "decision", "action", "token")


@dataclass(frozen=True)
class Batch:
    """A table for each level, with no padding. `size` is how many rows of the next level a row holds.

    episodes:  size, number, group, task, seed, end, bootstrap, and what is logged: success, return, length
               and the environment's measures. The last four count from the episode's start, in whichever batch.
    decisions: size, version (of the weights that decided).
    actions:   size, reward. Only actions that ran.
    tokens:    logprob (the sampler's; absent from demonstrations), value (with a critic).
    inputs:    a row for each decision, holding whatever the policy needs to score it again.
    """

    episodes: Columns
    decisions: Columns
    actions: Columns
    tokens: Columns
    inputs: Columns

    def offsets(self, outer: str, inner: str = "token") -> Tensor:
        """Where each `outer` row begins among the `inner` rows. A sum to any level is a segment sum over these."""
        tables = (self.episodes, self.decisions, self.actions)
        count = int(self.actions["size"].sum()) if outer == "token" else size(tables[LEVELS.index(outer)])
        offsets = torch.arange(count + 1, device=self.actions["size"].device)
        for table in tables[LEVELS.index(outer) : LEVELS.index(inner)]:
            offsets = offsets_of(table["size"])[offsets]
        return offsets

    def select(self, episodes: Tensor) -> "Batch":
        """Whole episodes, by index or by mask."""
        episodes = torch.arange(size(self.episodes), device=episodes.device)[episodes]
        decisions, actions, tokens = (members(self.offsets("episode", level), episodes) for level in LEVELS[1:])
        return Batch(
            take(self.episodes, episodes),
            take(self.decisions, decisions),
            take(self.actions, actions),
            take(self.tokens, tokens),
            take(self.inputs, decisions),
        )

    def to(self, device: torch.device) -> "Batch":
        """Moves all but `inputs`, which are large, and follow a micro-batch at a time."""
        tables = (move(table, device) for table in (self.episodes, self.decisions, self.actions, self.tokens))
        return Batch(*tables, inputs=self.inputs)  # type: ignore[misc]

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        return Batch(**{name: concat(vars(batch)[name] for batch in batches) for name in vars(batches[0])})
