"""Counting what crosses between the host and a device, with `meta` as the device."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META, aten = torch.device("meta"), torch.ops.aten


class Transfers(TorchDispatchMode):
    """An operation whose result's shape depends on values, such as `nonzero`, raises on `meta` by itself."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        there, here = any(t.is_meta for t in tensors), any(not t.is_meta and t.dim() for t in tensors)
        to = kwargs.get("device") if function is aten._to_copy.default else None
        if there and function is aten._local_scalar_dense.default:
            self.counts["reads"] += 1
            return 0.0
        if there and to == torch.device("cpu"):
            self.counts["reads"] += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if here and (there or to == META):
            self.counts["uploads" if kwargs.get("non_blocking") else "blocking uploads"] += 1
        return function(*args, **kwargs)
