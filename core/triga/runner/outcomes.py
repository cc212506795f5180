"""From a table of episodes to the means that are logged: over all of them, and over each subset of their tasks."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from triga.batch import Batch, EpisodeTable
from triga.ragged import segment_ids
from triga.table import Table
from triga_envs import Spec


def columns(episodes: EpisodeTable) -> dict[str, Tensor]:
    """Return what is reported of each episode, by the names of the metrics."""
    return {
        "length": episodes.length,
        "return": episodes.total_reward,
        "success": episodes.success,
        **episodes.measures,
    }


def means(outcomes: Mapping[str, Tensor]) -> dict[str, float | None]:
    """Average each column over the episodes that have it. A mean is None if none has."""
    present = {name: column[~column.isnan()].double() for name, column in outcomes.items()}
    return {name: float(column.mean()) if len(column) else None for name, column in present.items()}


def by_subset(spec: Spec, episodes: EpisodeTable) -> dict[str, EpisodeTable]:
    """Return the episodes of each name in `Spec.subsets` that has any."""
    rows = defaultdict(list)
    for row, task in enumerate(episodes.task.tolist() if spec.subsets else ()):
        for name in spec.subsets[task]:
            rows[name].append(row)
    return {name: episodes[torch.tensor(own)] for name, own in rows.items()}


@dataclass(frozen=True)
class ActionSums(Table):
    """Each episode's sums over the actions that it ran, from which the `action/` metrics come."""

    count: Tensor
    """[episodes]: the number of actions."""
    values: Tensor
    squares: Tensor
    """This and `values` are [episodes, dimensions]."""
    saturated: Tensor
    """[episodes]: the share of each action's limited dimensions that lay at or beyond a limit. NaN without limits."""

    @classmethod
    def of(cls, batch: Batch, spec: Spec) -> "ActionSums | None":
        if batch.actions.values is None:
            return None
        actions = batch.actions.values.reshape(len(batch.actions), -1).double()
        offsets = batch.offsets("episode", "action")
        unknown = [(-torch.inf, torch.inf)] * actions.shape[1]
        low, high = actions.new_tensor(spec.saturation_limits or unknown).T
        saturated = ((actions <= low) | (actions >= high))[:, low.isfinite() | high.isfinite()].double().mean(1)
        sums = (
            each.new_zeros(len(batch.episodes), *each.shape[1:]).index_add(0, segment_ids(offsets), each)
            for each in (actions, actions.square(), saturated)
        )
        return cls(offsets.diff(), *sums)

    def metrics(self) -> dict[str, float]:
        count = self.count.sum()
        variances = self.squares.sum(0) / count - (self.values.sum(0) / count).square()
        metrics = {"action/std": variances.clamp(min=0).sqrt().mean(), "action/saturated": self.saturated.sum() / count}
        return {name: float(value) for name, value in metrics.items() if not value.isnan()}
