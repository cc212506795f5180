"""Reading single tensors under transformers' names, so that a rank touches only the bytes that it will hold."""

from collections.abc import Mapping

import torch
from safetensors import safe_open
from torch import Tensor

from triga import UserError
from triga.training import store
from triga_reasoning.config.megatron import refusal
from triga_reasoning.megatron.mapping import Reader
from triga_reasoning.model import loading


def published(path: str) -> Reader:
    """Read a Hugging Face checkpoint. Most store each expert apart, and its gate apart from its up projection."""
    opened = [safe_open(file, "pt") for file in loading.files(path)]
    if not opened:
        raise UserError(refusal(f"policy.path={path}, which has no safetensors"))
    owners = {key: file for file in opened for key in file.keys()}  # noqa: SIM118

    def read(name: str, expert: int | None) -> Tensor:
        if name in owners:
            return owners[name].get_tensor(name)[slice(None) if expert is None else expert]
        if expert is None:
            raise UserError(f"policy.path={path} lacks the model's tensor {name}.")
        layer, _, matrices = name.removesuffix("_proj").rpartition(".")
        return torch.cat([read(f"{layer}.{expert}.{matrix}_proj.weight", None) for matrix in matrices.split("_")])

    return read


def saved(pieces: Mapping[str, list[Tensor]], suffix: str = "") -> Reader:
    """Read a run's checkpoint, as `store.load` gives it, whichever trainer wrote it."""

    def read(name: str, expert: int | None) -> Tensor:
        if expert is None:
            return store.JoinedTensors(pieces)[name + suffix]
        return [row for piece in pieces[name + suffix] for row in piece][expert]

    return read
