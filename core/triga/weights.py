"""Named tensors on their way from a trainer to an engine or a file, and back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from triga_envs import UserError

Bucket = dict[str, Tensor]
Layout = list[tuple[str, torch.dtype, torch.Size]]


class ShapeMismatch(UserError):
    """The error for weights that have other names or shapes than the policy that they are for."""


def buckets(tensors: Iterable[tuple[str, Tensor]], limit_bytes: int) -> Iterator[Bucket]:
    """Yield the tensors in order, at most `limit_bytes` at a time. A larger tensor goes alone."""
    bucket: Bucket = {}
    used = 0
    for name, tensor in tensors:
        if bucket and used + tensor.nbytes > limit_bytes:
            yield bucket
            bucket, used = {}, 0
        bucket[name] = tensor.detach()
        used += tensor.nbytes
        if used >= limit_bytes:  # before the next is made
            yield bucket
            bucket, used = {}, 0
    if bucket:
        yield bucket


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    """Return an order in which the tensors can lie end to end: the widest types first, so that each is aligned."""
    return sorted(((name, t.dtype, t.shape) for name, t in tensors.items()), key=lambda entry: -entry[1].itemsize)


def byte_sizes(layout: Layout) -> list[int]:
    return [shape.numel() * dtype.itemsize for _, dtype, shape in layout]


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8) if tensor.numel() else tensor.new_empty(0).byte()


def pack(bucket: Bucket) -> tuple[Layout, Tensor]:
    layout = layout_of(bucket)
    return layout, torch.cat([as_bytes(bucket[name]) for name, _, _ in layout])


def unpack(layout: Layout, packed: Tensor) -> Bucket:
    """Return the tensors that `pack` laid end to end, as views of `packed`."""
    parts = zip(layout, packed.split(byte_sizes(layout)), strict=True)
    return {name: part.view(dtype).view(shape) for (name, dtype, shape), part in parts}


def check_fit(targets: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]], *, complete: bool) -> None:
    """Raise if a name or a shape does not fit the targets. With `complete`, every target must be among `shapes`."""
    problems = {
        "unexpected": [name for name in shapes if name not in targets],
        "missing": [name for name in targets if complete and name not in shapes],
        "of another shape": [name for name in shapes if name in targets and tuple(shapes[name]) != targets[name].shape],
    }
    if any(problems.values()):
        listed = "; ".join(
            f"{len(names)} {fault}, such as {', '.join(names[:3])}" for fault, names in problems.items() if names
        )
        message = f"the weights do not fit the policy as it is set ({listed})."
        if problems["of another shape"]:
            name = problems["of another shape"][0]
            message += (
                f" {name} is {list(shapes[name])}, and the policy's is {list(targets[name].shape)}: they were trained "
                "with another size of policy, observation or action."
            )
        raise ShapeMismatch(message)


@torch.no_grad()
def assign(targets: Mapping[str, Tensor], source: Mapping[str, Tensor], *, complete: bool) -> None:
    """Copy `source` into `targets` in place."""
    check_fit(targets, {name: tensor.shape for name, tensor in source.items()}, complete=complete)
    for name, tensor in source.items():
        targets[name].copy_(tensor)
