"""Steps between a network's numbers and a robot's. Each has an inverse, which turns demonstrations into targets.

Actions are [decisions, steps, dimensions] and the robot's raw state is [decisions, dimensions], both in float64.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from triga import UserError
from triga_embodied.vla.checkpoints.statistics import Figures
from triga_envs.actions import ActionRange

_FIELDS = {"quantiles": ("q01", "q99"), "extremes": ("min", "max"), "std": ("mean", "std")}


class Transform(nn.Module):
    """One invertible step from a network's numbers towards a robot's commands."""

    def forward(self, actions: Tensor, state: Tensor) -> Tensor:
        """Convert actions from the network's side towards the robot's."""
        raise NotImplementedError

    def inverse(self, actions: Tensor, state: Tensor) -> Tensor:
        raise NotImplementedError


class Scale(Transform):
    """The step that maps [-1, 1], or standard deviations, to the robot's units.

    Statistics beyond its dimensions are padding.
    """

    centre: Tensor
    radius: Tensor

    def __init__(self, figures: Figures, by: str, eps: float, dimensions: int, stored: bool = False) -> None:
        super().__init__()
        self._by, self._eps = by, eps
        first, second = (torch.tensor(figures[field][:dimensions], dtype=torch.float64) for field in _FIELDS[by])
        radius = second + eps if by == "std" else (second - first + eps) / 2
        applies = torch.tensor((figures.get("mask") or [True] * dimensions)[:dimensions], dtype=torch.bool)
        self.register_buffer("centre", (first if by == "std" else first + radius).where(applies, 0), stored)
        self.register_buffer("radius", radius.where(applies, 1), stored)

    def figures(self) -> dict[str, list[float]]:
        """Return the statistics that give this scale."""
        low = self.centre - self.radius
        rows = (self.centre, self.radius - self._eps) if self._by == "std" else (low, low + 2 * self.radius - self._eps)
        return {field: row.tolist() for field, row in zip(_FIELDS[self._by], rows, strict=True)}

    @staticmethod
    def length(figures: Figures | None, by: str, what: str) -> int:
        """Return how many dimensions the statistics cover."""
        lists = [(figures or {}).get(field) for field in _FIELDS[by]]
        numbers = all(isinstance(row, list) and all(isinstance(x, int | float) for x in row) for row in lists)
        if not numbers or len(lists[0] or ()) != len(lists[1] or ()):
            fields = " and ".join(_FIELDS[by])
            raise UserError(f"policy.normalize={by} needs {fields} for the {what}, which the statistics lack.")
        return len(lists[0] or ())

    def forward(self, actions: Tensor, state: Tensor) -> Tensor:
        return actions * self.radius + self.centre

    def inverse(self, actions: Tensor, state: Tensor) -> Tensor:
        return (actions - self.centre) / self.radius


class ClippedScale(Scale):
    """A scale whose normalised numbers stay between -1 and 1, and are 0 in a dimension that never varied."""

    def forward(self, actions: Tensor, state: Tensor) -> Tensor:
        return super().forward(actions.clamp(-1, 1), state)

    def inverse(self, actions: Tensor, state: Tensor) -> Tensor:
        return super().inverse(actions, state).clamp(-1, 1) * (self.radius > self._eps)


class Delta(Transform):
    """The step for actions whose first dimensions are predicted relative to the state at the start of the chunk."""

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self._dimensions = dimensions

    def forward(self, actions: Tensor, state: Tensor) -> Tensor:
        return actions + nn.functional.pad(state[:, None, : self._dimensions], (0, actions.shape[2] - self._dimensions))

    def inverse(self, actions: Tensor, state: Tensor) -> Tensor:
        return self.forward(actions, -state)


class Select(Transform):
    """The step for a robot that takes only some of the network's dimensions. In targets the others are zero."""

    def __init__(self, kept: Sequence[int], dimensions: int) -> None:
        super().__init__()
        self._kept, self._dimensions = list(kept), dimensions

    def forward(self, actions: Tensor, state: Tensor) -> Tensor:
        return actions[..., self._kept]

    def inverse(self, actions: Tensor, state: Tensor) -> Tensor:
        spread = actions.new_zeros(*actions.shape[:2], self._dimensions)
        spread[..., self._kept] = actions
        return spread


class Bounds(Transform):
    """The step that undoes the scaling that an environment with bounded actions is about to apply."""

    centre: Tensor
    radius: Tensor

    def __init__(self, ranges: Sequence[ActionRange]) -> None:
        super().__init__()
        low, high = torch.tensor([each.span for each in ranges], dtype=torch.float64).T
        self.register_buffer("centre", (high + low) / 2, persistent=False)
        self.register_buffer("radius", ((high - low) / 2).where(high > low, 1), persistent=False)

    def forward(self, actions: Tensor, state: Tensor) -> Tensor:
        return (actions - self.centre) / self.radius

    def inverse(self, actions: Tensor, state: Tensor) -> Tensor:
        return actions * self.radius + self.centre


class Gripper(Transform):
    """The step from the last dimension, 0 for closed and 1 for open, to a command that is `opens` or its negative."""

    def __init__(self, opens: int) -> None:
        super().__init__()
        self._opens = opens

    def forward(self, actions: Tensor, state: Tensor) -> Tensor:
        return torch.cat([actions[..., :-1], (2 * (actions[..., -1:] > 0.5) - 1).to(actions) * self._opens], -1)

    def inverse(self, actions: Tensor, state: Tensor) -> Tensor:
        return torch.cat([actions[..., :-1], (actions[..., -1:] * self._opens > 0).to(actions)], -1)
