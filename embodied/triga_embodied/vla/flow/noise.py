"""The layers with which a flow VLA reads the time, and learns its noise."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from triga_embodied.vla.nn.linear import Float32Linear, container


def embed_time(time: Tensor, width: int) -> Tensor:
    """Embed [rows] times as [rows, width] sines and cosines.

    The shortest period is 0.004, which float32 would not resolve.
    """
    periods = 0.004 * 1000 ** torch.linspace(0, 1, width // 2, dtype=torch.float64, device=time.device)
    angles = 2 * math.pi * time.double()[:, None] / periods
    return torch.cat([angles.sin(), angles.cos()], 1).float()


class NoiseHead(nn.Module):
    """Flow-Noise's network, from an action token's hidden state to a bounded standard deviation for each dimension."""

    logvar_min: Tensor
    logvar_max: Tensor

    def __init__(self, width: int, dimensions: int, least: float, most: float) -> None:
        super().__init__()
        layers = (
            container(linear_1=Float32Linear(*shape)) for shape in itertools.pairwise((width, 128, 64, dimensions))
        )
        self.mlp_logvar: Any = container(moduleList=nn.ModuleList(layers))
        self.register_buffer("logvar_min", torch.tensor([2 * math.log(least)]))
        self.register_buffer("logvar_max", torch.tensor([2 * math.log(most)]))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.mlp_logvar.moduleList:
            x = layer.linear_1(x).tanh()
        return ((self.logvar_min + (self.logvar_max - self.logvar_min) * (x + 1) / 2) / 2).exp()
