"""CUDA graphs, imitated on a CPU. A replay runs the recorded operations on the recorded tensors, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from triga.compilation import graphs

READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.overwritten, self.addresses, self.replays = [], [], [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        by_integers = operator is torch.ops.aten.index.Tensor and all(
            t.dtype != torch.bool for t in tensors_in(args[1])
        )
        if any(tag in operator.tags for tag in READS) and not by_integers:
            raise RuntimeError(f"{operator} reads the device")
        if operator._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = operator(*args, **kwargs)
        self.steps.append((operator, args, kwargs, result))
        self.addresses += [(tensor, tensor.data_ptr()) for tensor in tensors_in((args, kwargs))]
        return result

    def replay(self):
        assert all(tensor.data_ptr() == address for tensor, address in self.addresses), "a tensor has moved"
        self.replays += 1
        with torch.autocast("cpu", enabled=False), torch._C.DisableTorchFunction():
            for operator, args, kwargs, result in self.steps:
                if not operator.is_view:
                    for old, new in zip(tensors_in(result), tensors_in(operator(*args, **kwargs)), strict=True):
                        old.copy_(new)

    def pool(self):
        return None


def capture(function):
    graph = Graph()
    try:
        with graph:
            outputs = function()
    finally:  # A real capture runs nothing.
        with torch.no_grad():
            for tensor, before in reversed(graph.overwritten):
                tensor.copy_(before)
    return graph, outputs


def imitate(monkeypatch):
    """Returns the list to which each captured graph is added."""
    captured = []

    def capture_and_keep(function, pool):
        graph, outputs = capture(function)
        captured.append(graph)
        return graph, outputs

    monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
    monkeypatch.setattr(graphs, "capture_graph", capture_and_keep)
    return captured
