"""Faults that the simulated card must notice. Each is planted in Triga's own code, or run through it."""

from unittest.mock import patch

import torch

import cubins
import numbers_check
from fake_gpu import FakeGPU
from interpreted_gpu import InterpretedGPU
from triga.compilation.compiler import Compiler
from triga.compilation.graphs import Graphs
from triga_reasoning.model import experts, tree


def captured(function):
    return lambda gpu: Graphs(Compiler(enabled=True)).call(function, torch.ones(4, device="cuda"))


def breaks_the_graph(gpu):
    Compiler(enabled=True).call(lambda x: print(end="") or 2 * x, torch.ones(4, device="cuda"))


def reads_experts_offsets(gpu):
    tokens, weights = torch.ones(16, 16, device="cuda"), torch.ones(2, 16, 16, device="cuda")
    ends = torch.full((2,), 8, dtype=torch.int32, device="cuda")
    Graphs(Compiler(enabled=True)).call(experts._grouped_mm, tokens, weights, ends)


def needs_too_much_shared_memory(gpu):
    Compiler(enabled=True).call(lambda x: x.softmax(1), torch.ones(4, 50_000, device="cuda"))
    cubins.assemble(gpu.kernels.values(), gpu.card._replace(shared_bytes=1))


def reads_out_of_bounds(gpu):
    rows = torch.full((4,), 9, device="cuda")
    Compiler(enabled=True).call(lambda x, rows: 2 * x[rows], torch.ones(4, 8, device="cuda"), rows)


WITHOUT_NUMBERS = {
    "nothing": captured(lambda x: 2 * x),
    "a read in a capture": captured(lambda x: x * x.sum().item()),
    "an upload in a capture": captured(lambda x: x * torch.tensor([1.0, 2, 3, 4], device="cuda")),
    "a mask in a capture": captured(lambda x: x[x > 0]),
    "experts' offsets in a capture": reads_experts_offsets,
    "a mix of devices": captured(lambda x: x * torch.ones(4)),
    "a graph break": breaks_the_graph,
    "too much shared memory": needs_too_much_shared_memory,
}


def outcomes(card, kind="shapes"):
    """Yield the name of the error that each fault gives. For a wrong number, it is the largest gap."""
    gpu = InterpretedGPU(card) if kind == "numbers" else FakeGPU(card)
    for name, fault in ({"out of bounds": reads_out_of_bounds} if kind == "numbers" else WITHOUT_NUMBERS).items():
        try:
            with gpu:
                fault(gpu)
        except Exception as error:
            yield name, f"{type(error).__name__}: {error}"[:300]
        else:
            yield name, "passed"
    if kind == "numbers":
        right = tree.block_tables

        def without_whole_squares_by_keys(ends):
            """Only FlexAttention's backward pass reads these."""
            *tables, counts, indices = right(ends)
            return (*tables, 0 * counts, indices)

        with patch.object(tree, "block_tables", without_whole_squares_by_keys):
            yield "a wrong table", numbers_check.gaps(gpu, "qwen2", "float32", acts=False)
