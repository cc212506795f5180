"""FSDP2. A sharded tensor is split by rows; every function here takes a plain tensor too, as one shard."""

import math
import warnings
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from triga import capabilities
from triga.capabilities import LoadsLazily
from triga.config import TorchTrainerConfig, TrainerConfig
from triga.device import Compute
from triga.policy import Policy
from triga.training import ranks
from triga.weights import check_fit

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_needed(config: TrainerConfig) -> bool:
    """Whether the trainer lays the policy out itself, and so takes one that is built on `meta`."""
    return ranks.count() > 1 or config.standalone


def shard(config: TorchTrainerConfig, compute: Compute, *policies: Policy) -> None:
    """Shard policies in place, and then fill what they left on `meta`. Gradients are summed over ranks."""
    from torch.distributed import fsdp, init_device_mesh  # slow to import, and one device has no need of it

    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no score is changed in place
    size, kind = config.shards(ranks.count()), compute.device.type
    mesh = init_device_mesh(kind, (ranks.count() // size, size), mesh_dim_names=("replica", "shard"))
    options: dict[str, Any] = {"mesh": mesh if size < ranks.count() else mesh["shard"]}
    if config.cpu_offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=kind == "cuda")
    # Blocks are gathered narrow: left to autocast, a narrow copy of every block would outlive its resharding.
    # What lies outside them, such as a value head or a standard deviation, stays in float32.
    narrow = fsdp.MixedPrecisionPolicy(compute.dtype, torch.float32, cast_forward_inputs=False)
    if kind == "cpu" and any(isinstance(module, torch.nn.LayerNorm) for module in policies[0].modules()):
        narrow = fsdp.MixedPrecisionPolicy()  # a CPU's layer norm takes no narrow weights with wide inputs
    for policy in policies:
        blocks = [fsdp.fully_shard(block, mp_policy=narrow, **options) for block in policy.blocks()]
        unsharded = {parameter for module in capabilities.frozen_modules(policy) for parameter in module.parameters()}
        for unit in (*blocks, fsdp.fully_shard(policy, ignored_params=unsharded, **options)):
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_reduce_scatter_unused_params(True)  # a rank may not have used every expert of a mixture
        _fill(policy, torch.device("cpu") if config.cpu_offload else compute.device)
        for module in capabilities.frozen_modules(policy):
            module.to(compute.device)


@torch.no_grad()
def _fill(policy: Policy, device: torch.device) -> None:
    on_meta = {name for name, parameter in policy.named_parameters() if parameter.is_meta}
    if not on_meta:
        return
    # `to_empty` would also wipe the tensors that have their values.
    policy._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
    targets = dict(policy.named_parameters(remove_duplicate=False)) | dict(policy.named_buffers())
    filled = set()
    for name, value in policy.pretrained() if isinstance(policy, LoadsLazily) else ():
        check_fit(targets, {name: value.shape}, complete=False)
        put(targets[name], value, 0)
        filled.add(id(targets[name]))
    check_fit({name: targets[name] for name in sorted(on_meta) if id(targets[name]) not in filled}, {}, complete=True)


def reshard(policy: Policy) -> None:
    """Shard the outermost parameters again, which a forward pass with no backward pass leaves gathered."""
    if hasattr(policy, "reshard"):
        policy.reshard()  # type: ignore[operator]


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows, sharing their memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def first_row(tensor: Tensor) -> int:
    """Return the index in the whole tensor of this rank's first row."""
    if not is_sharded(tensor):
        return 0
    mesh = tensor.device_mesh
    return mesh.get_local_rank(mesh.ndim - 1) * math.ceil(len(tensor) / mesh.size(mesh.ndim - 1))


def full_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Gather all the rows of a sharded tensor. Every rank must call this."""
    tensor = tensor.to(device)
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@torch.no_grad()
def put(target: Tensor, rows: Tensor, start: int) -> None:
    """Copy into this rank's shard of `target` the part of `rows` that belongs to it, and read no other part.

    `start` is the index in the whole tensor of the first of `rows`.
    """
    mine = local(target)
    if not mine.dim():
        mine.copy_(rows)
        return
    start -= first_row(target)
    first, last = max(0, start), min(len(mine), start + len(rows))
    if first < last:
        mine[first:last].copy_(rows[first - start : last - start])
