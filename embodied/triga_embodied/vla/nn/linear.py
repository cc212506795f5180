"""Linear layers that can take a LoRA adapter in place, so that every tensor keeps its published name."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from triga.device import full_precision, rounded


class Linear(nn.Linear):
    """A linear layer that can take a LoRA adapter in place.

    With a shape for `inputs`, the weight is stored as that of a convolution over one patch.
    """

    scale = 0.0
    """The factor on the adapter's output, while the adapter is on."""

    def __init__(self, inputs: int | tuple[int, ...], outputs: int, bias: bool = True) -> None:
        shape = (inputs,) if isinstance(inputs, int) else inputs
        super().__init__(math.prod(shape), outputs, bias)
        self.weight = nn.Parameter(self.weight.detach().view(outputs, *shape))

    def add_adapter(self, rank: int, alpha: float) -> None:
        self.lora_A = nn.Linear(self.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, self.out_features, bias=False)
        nn.init.normal_(self.lora_A.weight, std=1 / rank)
        nn.init.zeros_(self.lora_B.weight)
        self.scale = self._scale = alpha / rank

    def enable_adapters(self, on: bool) -> None:
        self.scale = self._scale if on else 0.0

    def forward(self, input: Tensor) -> Tensor:
        input = rounded(input)
        output = linear(input, self.weight.flatten(1), self.bias)
        return output + self.lora_B(self.lora_A(input) * self.scale) if self.scale else output


class Float32Linear(Linear):
    """A linear layer that runs in float32 under any precision. A head's rounding would go straight into a log-prob."""

    @full_precision()
    def forward(self, input: Tensor, rows: slice = slice(None)) -> Tensor:
        input = input.float()
        output = linear(input, self.weight[rows].float(), None if self.bias is None else self.bias[rows])
        return output + linear(self.lora_A(input) * self.scale, self.lora_B.weight[rows]) if self.scale else output


def merge(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Return a weight with its LoRA adapter added, in float32."""
    with full_precision():
        return weight.float() + scale * (up.flatten(1).float() @ down.flatten(1).float()).view_as(weight)


class Projector(nn.Module):
    """Layers `fc1`, `fc2` and so on, with a GELU between each two."""

    def __init__(self, *widths: int, approximate: str = "none") -> None:
        super().__init__()
        self._approximate = approximate
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths), 1):
            self.add_module(f"fc{number}", Linear(inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.children()
        x = first(x)
        for layer in rest:
            x = layer(nn.functional.gelu(x, approximate=self._approximate))
        return x


class ValueHead(nn.Module):
    """A VLA's critic, a perceptron on one of its hidden states.

    It starts at zero everywhere, so that the first advantages come from rewards alone.
    """

    def __init__(self, widths: Sequence[int], activation: Callable[[], nn.Module], last_bias: bool) -> None:
        super().__init__()
        hidden = [part for sizes in itertools.pairwise(widths[:-1]) for part in (Float32Linear(*sizes), activation())]
        self.mlp = nn.Sequential(*hidden, Float32Linear(widths[-2], widths[-1], last_bias))
        for parameter in self.mlp[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x)


def container(**members: nn.Module | Tensor) -> nn.Module:
    """Return a module that only gives its members their published names. A tensor becomes a parameter."""
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)
    return module
