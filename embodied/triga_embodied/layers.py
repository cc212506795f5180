"""Small parts that the from-scratch policies share."""

import torch
from torch import Tensor, nn

from triga.device import upload

_CLAMP = 10
"""The most standard deviations that a standardised input shows."""
_LEAST_ACTION_STD = 0.05
"""A dimension that the demonstrations hardly move is still explored, and does not swamp the loss."""


def perceptron(inputs: int, width: int, outputs: int, activation: type[nn.Module], gain: float) -> nn.Sequential:
    """Return an orthogonally initialised MLP with two hidden layers. `gain` scales the output layer's weights."""
    layers = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    for layer, scale in zip(layers, (2**0.5, 2**0.5, gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], activation(), layers[1], activation(), layers[2])


class Standardize(nn.Module):
    """A layer that scales each feature by the mean and variance of all the rows given to `update`."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    is_trained_on = False
    """Whether the layers after it came trained, so that new statistics would change what they compute."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("variance", torch.ones(features))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) * (self.variance + 1e-6).rsqrt()).clamp(-_CLAMP, _CLAMP)

    def update(self, rows: Tensor) -> None:
        rows = upload(rows, self.mean.device).float()
        if self.is_trained_on:
            self._widen(rows)
            return
        variance, mean = torch.var_mean(rows, dim=0, correction=0)
        self.count += len(rows)
        new, shift = len(rows) / self.count, mean - self.mean
        self.variance.copy_((1 - new) * self.variance + new * variance + new * (1 - new) * shift.square())
        self.mean += new * shift

    def _widen(self, rows: Tensor) -> None:
        """Raise the variance of each feature that is clamped in over a third of the rows, as on a new task."""
        is_saturated = (self(rows).abs() == _CLAMP).float().mean(0) > 1 / 3
        self.variance.copy_(torch.where(is_saturated, (rows - self.mean).square().mean(0), self.variance))


class ActionUnits(nn.Module):
    """A change of units that gives each dimension of the first demonstrations mean 0 and variance 1, so that noise
    suits each alike.

    Unless it `fits`, it leaves actions as they are, and checkpoints hold nothing of it.
    """

    is_fitted: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, dimensions: int, *, fits: bool) -> None:
        super().__init__()
        self.register_buffer("is_fitted", torch.tensor(int(not fits)), persistent=fits)
        self.register_buffer("mean", torch.zeros(dimensions), persistent=fits)
        self.register_buffer("std", torch.ones(dimensions), persistent=fits)

    def normalized(self, actions: Tensor) -> Tensor:
        return (actions - self.mean) / self.std

    def restored(self, normalized: Tensor) -> Tensor:
        return normalized * self.std + self.mean

    def fit_once(self, actions: Tensor) -> None:
        if not self.is_fitted:
            std, mean = torch.std_mean(upload(actions, self.mean.device).float(), dim=0, correction=0)
            self.mean.copy_(mean)
            self.std.copy_(std.clamp(min=_LEAST_ACTION_STD))
            self.is_fitted.fill_(1)
