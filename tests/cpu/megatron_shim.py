"""Lets megatron-core run on a CPU. A .pth file imports this into each process of the test venv.

It acts only in a process that imports Megatron, where it makes the CPU answer to the name `cuda`.
"""

import contextlib
import os
import sys


class Stream:
    """Also an event. On a CPU, all work is done by the time that it has been asked for."""

    def __init__(self, *args, **options):
        pass

    def __getattr__(self, name):
        return Stream


def answer_to_cuda():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import torch
    from torch.utils._device import _device_constructors

    _device_constructors()  # cached now, so that `with torch.device(...)` goes on knowing the real functions

    def on_cpu(make):
        def made(*args, pin_memory=False, **options):
            if str(options.get("device")).startswith("cuda"):
                options["device"] = "cpu"
            return make(*args, **options)

        return made

    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    kind = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *args: kind(tensor, *args) if args else kind(tensor).replace(".", ".cuda.")
    torch.Tensor.cuda = lambda tensor, *args, **options: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args: None
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.manual_seed = lambda seed: None

    def all_to_all(*args, exchange=torch.distributed.all_to_all_single, **options):
        """Megatron turns the sizes into arrays only as it takes them off a GPU."""
        return exchange(*args, **{key: v.tolist() if torch.is_tensor(v) else v for key, v in options.items()})

    torch.distributed.all_to_all_single = all_to_all


class Importer:
    def find_spec(self, name, path, target=None):
        if name == "megatron.core.parallel_state":
            answer_to_cuda()
        if name == "megatron.core.transformer.attention":  # by now this has been imported, and is not yet in use
            random = sys.modules["megatron.core.tensor_parallel.random"]
            random._set_cuda_rng_state = lambda *args, **options: None


sys.meta_path.insert(0, Importer())
