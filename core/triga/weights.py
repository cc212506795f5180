"""Named tensors on their way from a trainer to an engine or a file, and back."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from triga_envs import UserError

Bucket = dict[str, Tensor]


def buckets(tensors: Mapping[str, Tensor], limit_bytes: int) -> Iterator[Bucket]:
    """The tensors in order, at most `limit_bytes` at a time. A larger tensor goes alone."""
    bucket: Bucket = {}
    used = 0
    for name, tensor in tensors.items():
        if bucket and used + tensor.nbytes > limit_bytes:
            yield bucket
            bucket, used = {}, 0
        bucket[name] = tensor.detach()
        used += tensor.nbytes
    if bucket:
        yield bucket


@torch.no_grad()
def assign(targets: Mapping[str, Tensor], source: Mapping[str, Tensor], *, complete: bool) -> None:
    """Copy `source` into `targets` in place. With `complete`, it must cover them all."""
    faults = {
        "unexpected": [name for name in source if name not in targets],
        "missing": [name for name in targets if complete and name not in source],
        "of another shape": [name for name in source if name in targets and source[name].shape != targets[name].shape],
    }
    if any(faults.values()):
        listed = "; ".join(
            f"{len(names)} {fault}, such as {', '.join(names[:3])}" for fault, names in faults.items() if names
        )
        raise UserError(f"the weights do not fit the policy as it is set ({listed}).")
    for name, tensor in source.items():
        targets[name].copy_(tensor)
