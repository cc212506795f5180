"""An ensemble of Q-networks that runs as one batched product a layer, and the random shifts of their frames."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from triga.capabilities import CriticEncoder
from triga.ragged import Columns


class EnsembleLinear(nn.Module):
    """A linear layer for each member, initialised as `nn.Linear` is. With `normalized`, a layer norm follows each."""

    def __init__(self, members: int, inputs: int, outputs: int, *, normalized: bool = False) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))
        self.norm_scale = nn.Parameter(torch.ones(members, 1, outputs)) if normalized else None
        self.norm_shift = nn.Parameter(torch.zeros(members, 1, outputs)) if normalized else None

    def forward(self, x: Tensor, members: Tensor | slice) -> Tensor:
        """Map [members, rows, inputs] to [members, rows, outputs]."""
        x = torch.baddbmm(self.bias[members], x, self.weight[members])
        if self.norm_scale is None or self.norm_shift is None:
            return x
        return torch.addcmul(self.norm_shift[members], layer_norm(x, x.shape[-1:]), self.norm_scale[members])


class Critics(nn.Module):
    """SAC's ensemble of Q-networks.

    The members share one encoder of observations, and each has two hidden layers of its own.
    """

    def __init__(self, encoder: CriticEncoder, action_size: int, members: int, width: int, *, normalized: bool) -> None:
        super().__init__()
        self.encoder, self._members = encoder, members
        self.first = EnsembleLinear(members, encoder.features + action_size, width, normalized=normalized)
        self.second = EnsembleLinear(members, width, width, normalized=normalized)
        self.last = EnsembleLinear(members, width, 1)

    def forward(self, features: Tensor, actions: Tensor, members: Tensor | None = None) -> Tensor:
        """Return [members, rows] values, of all the members or of those with these indices."""
        chosen = slice(None) if members is None else members
        x = torch.cat([features, actions], 1).expand(self._members if members is None else len(members), -1, -1)
        x = self.first(x, chosen).relu_()
        x = self.second(x, chosen).relu_()
        return self.last(x, chosen).squeeze(2)

    def target_copy(self) -> "Critics":
        """Return a copy that takes no gradient, and that shares the encoder's running statistics."""
        return copy.deepcopy(self, {id(buffer): buffer for buffer in self.buffers()}).requires_grad_(False)


def frame_names(inputs: Columns) -> list[str]:
    """Return the names of the columns that are [rows, height, width, channels] bytes."""
    dense = {name: column for name, column in inputs.items() if isinstance(column, Tensor)}
    return [name for name, column in dense.items() if column.dtype == torch.uint8 and column.dim() == 4]


def shifted(frames: Tensor, shifts: Tensor) -> Tensor:
    """Move each frame by its [rows, 2] pixels up and to the left. The edges are repeated into the gap."""
    count, height, width, _ = frames.shape
    rows = (torch.arange(height, device=frames.device) + shifts[:, :1]).clamp(0, height - 1)
    columns = (torch.arange(width, device=frames.device) + shifts[:, 1:]).clamp(0, width - 1)
    return frames[torch.arange(count, device=frames.device)[:, None, None], rows[:, :, None], columns[:, None, :]]
