"""Writing a trained policy in the layout that its authors' loader reads, with adapters merged."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from triga.training import store
from triga.weights import buckets, check_fit
from triga_embodied.vla.base import RL_HEADS, VLA, root
from triga_embodied.vla.checkpoints import files
from triga_embodied.vla.checkpoints.checkpoint import SEPARATE
from triga_embodied.vla.nn.linear import merge

_SHARD_BYTES = 5 * 10**9


def write(policy: VLA, trained: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
    """Write a trained VLA's files into `folder`.

    `policy` is built for `meta`, and one tensor is in memory at a time. Those that changed are stored as `dtype`.
    """
    check_fit(policy.tensors(), {name: trained[name].shape for name in trained}, complete=True)
    policy.robot.keep_fitted_statistics({name: trained[f"robot.{name}"] for name in policy.robot.state_dict()})
    source, value = policy.checkpoint, partial(_value, policy, trained)

    def stored(name: str, like: Tensor) -> Tensor:
        changed = name in trained or _adapter(name, "A") in trained or source.is_adapted(name)
        return like.to("meta", dtype if changed else source.like[name].dtype)

    policy.write_files(folder)
    network, readers = {}, {}
    for name, like in policy.layout.items():
        shape, readers[name] = policy.as_stored(name, partial(value, name))
        network[name] = stored(name, like).new_empty(shape)
    for file, contents in policy.weight_files(network, folder).items():
        _write_renamed(folder / file, contents, network, lambda name: readers[name]())
    held = {name: tensor for name, tensor in policy.state_dict().items() if ".lora_" not in name}
    if heads := {name: tensor for name, tensor in held.items() if root(name) in RL_HEADS}:
        store.write(folder / "rl_heads.safetensors", heads, value)
    for module in SEPARATE:
        names = [name for name in held if root(name) == module]
        tensors = {name.partition(".")[2]: value(name).to(stored(name, held[name]).dtype, copy=True) for name in names}
        if tensors:
            torch.save(tensors, folder / f"{module}--latest_checkpoint.pt")


def in_shards(names: Mapping[str, str], tensors: Mapping[str, Tensor], folder: Path) -> dict[str, dict[str, str]]:
    """Lay out `VLA.weight_files` as shards with an index, as transformers does. `names` maps theirs to ours."""
    published = {theirs: tensors[ours] for theirs, ours in names.items()}
    shards = list(buckets(published.items(), _SHARD_BYTES))
    named = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    places = {name: file for file, shard in named.items() for name in shard}
    index = {"metadata": {"total_size": sum(like.nbytes for like in published.values())}, "weight_map": places}
    files.write_json(folder / "model.safetensors.index.json", index)
    return {file: {name: names[name] for name in shard} for file, shard in named.items()}


def _write_renamed(
    file: Path, names: Mapping[str, str], tensors: Mapping[str, Tensor], value: Callable[[str], Tensor]
) -> None:
    store.write(file, {theirs: tensors[ours] for theirs, ours in names.items()}, lambda theirs: value(names[theirs]))


def _value(policy: VLA, trained: Mapping[str, Tensor], name: str) -> Tensor:
    value = trained[name] if name in trained else policy.checkpoint[name]
    if _adapter(name, "A") not in trained:
        return value
    scale = policy.get_submodule(name.removesuffix(".weight")).scale
    return merge(value, trained[_adapter(name, "A")], trained[_adapter(name, "B")], scale)  # type: ignore[arg-type]


def _adapter(name: str, matrix: str) -> str:
    return f"{name.removesuffix('.weight')}.lora_{matrix}.weight"
