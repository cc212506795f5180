"""A mixture's experts on the compiled path.

transformers' own can be compiled only with bfloat16 weights. These take any, and run in the precision of autocast.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from triga.device import rounded

NAME = "triga"
_MOST_DECODED_ROWS = 1024


@torch.library.custom_op("triga::grouped_mm", mutates_args=())
def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's tokens by its weight, with torch's own kernel.

    `ends` says where each expert's tokens end.
    """
    return torch.nn.functional.grouped_mm(left, right, offs=ends).contiguous()


@_grouped_mm.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    experts = ends.shape if right.dim() == 2 else ()
    return left.new_empty(*experts, left.shape[0], right.shape[-1])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    tokens, weights, ends = ctx.saved_tensors
    gradient = gradient.contiguous()
    return _grouped_mm(gradient, weights.mT, ends), _grouped_mm(gradient.T, tokens, ends).mT, None


_grouped_mm.register_autograd(_backward, setup_context=_save_inputs)


def _is_captured(inputs: Tensor) -> bool:
    """Whether these may be the tokens of a decoding step."""
    return inputs.is_cuda and not torch.is_grad_enabled() and inputs.shape[0] <= _MOST_DECODED_ROWS


def groups_on_device(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `grouped_mm` has a kernel. Otherwise it reads on the host where each expert's tokens end."""
    return device.type == "cuda" and dtype == torch.bfloat16 and _generation(device) in (9, 10)


@torch.compiler.assume_constant_result
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def _through_every_expert(experts: Any, inputs: Tensor, chosen: Tensor) -> Tensor:
    """Return [tokens, experts for each, width]. For few tokens the time goes to reading the weights in any case."""
    for_each = inputs.expand(experts.num_experts, -1, -1)
    gate, up = torch.bmm(for_each, experts.gate_up_proj.to(inputs.dtype).mT).chunk(2, 2)
    outputs = torch.bmm(experts.act_fn(gate) * up, experts.down_proj.to(inputs.dtype).mT)
    return outputs[chosen, torch.arange(inputs.shape[0], device=inputs.device)[:, None]]


def _forward(experts: Any, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Run each token through its chosen experts.

    `states` is [tokens, width]. `chosen` and `shares` are [tokens, experts for each].
    """
    inputs = rounded(states)
    dtype = inputs.dtype
    if _is_captured(inputs) and not groups_on_device(inputs.device, dtype):
        return (_through_every_expert(experts, inputs, chosen) * shares[..., None]).sum(1).to(states.dtype)
    expert_of_pair, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(experts.num_experts, device=states.device)
    ends = (expert_of_pair <= numbers[:, None]).sum(1, dtype=torch.int32)
    by_expert = inputs[order // chosen.shape[1]]
    gate, up = _grouped_mm(by_expert, experts.gate_up_proj.to(dtype).mT, ends).chunk(2, 1)
    outputs = _grouped_mm(experts.act_fn(gate) * up, experts.down_proj.to(dtype).mT, ends)
    by_token = outputs[order.argsort()].unflatten(0, chosen.shape)
    return (by_token * shares[..., None]).sum(1).to(states.dtype)


ExpertsInterface.register(NAME, _forward)
