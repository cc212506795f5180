"""Lets SGLang run on a CPU without its compiled kernels. A .pth file imports this into each process of the test venv.

SGLang has plain torch versions of the layers that the tests use, and falls back to them by itself.
"""

import sys
import types
from importlib.machinery import ModuleSpec

NEEDLESS = ("init_cpu_threads_env", "initialize")
"""They bind threads to cores, and set up shared memory between ranks."""


class Absent(types.ModuleType):
    """Any name can be imported from it, and raises if it is called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} is not compiled for this CPU")


def hash_columns(seeds, positions, columns):
    """[rows, columns] of 32 random bits, for seeded sampling. Triga's hash stands in for SGLang's MurmurHash kernel."""
    import torch

    from triga.seeds import key

    return (key(seeds.view(torch.int64)[:, None], positions.long()[:, None], columns) & (2**32 - 1)).to(torch.uint32)


def never_pin():
    """Its LoRA layers pin their small tensors, which takes a GPU."""
    import torch

    def unpinned(make):
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)


class Importer:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "sgl_kernel":
            return ModuleSpec(name, self, is_package=True)
        if name == "sglang.srt.lora.backend.torch_backend":
            never_pin()
        if name == "torchvision" and not hasattr(self, "vision"):
            import torch

            # PyPI's torchvision is built for CUDA's torch. Its operators do not load, yet it refers to these two.
            self.vision = torch.library.Library("torchvision", "FRAGMENT")
            for operator in ("nms", "qnms"):
                self.vision.define(f"{operator}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        return None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        if module.__name__ == "sgl_kernel":
            import torch

            for name in NEEDLESS:
                setattr(torch.ops.sgl_kernel, name, lambda *args: None)
            torch.ops.sgl_kernel.murmur_hash32_cpu = types.SimpleNamespace(default=hash_columns)


sys.meta_path.insert(0, Importer())
