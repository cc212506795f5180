"""A published checkpoint's tensors, read one at a time. None of its code is run."""

import math
import pickle
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from triga import UserError, peers
from triga_embodied.vla.checkpoints import files, lerobot
from triga_embodied.vla.nn.linear import merge

SEPARATE = ("action_head", "proprio_projector")
"""OpenVLA-OFT's modules, each in a file of its own."""

_PROBED_LAYERS = 16
_REFUSED = {"vision_backbone": "FiLM", "noisy_action_projector": "a diffusion head"}
_ALIASES = {
    "paligemma.model.language_model.embed_tokens.": "paligemma.lm_head.",
    **{f"value_head.head_l{layer + 1}.": f"value_head.mlp.{2 * layer}." for layer in range(3)},  # RLinf's earlier names
}
_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_WRAPPERS = re.compile(r"base_model\.model\.|(?<=\.)base_layer\.|(?<=\.)default\.")
"""What peft adds to a tensor's name."""


class _Adapter(NamedTuple):
    """Where one layer's LoRA matrices are stored."""

    file: Path
    down: str
    up: str
    scale: float


class Checkpoint:
    """A published checkpoint, whose tensors are read one at a time.

    `like` has each tensor's name, shape and type, on `meta`. Indexing gives its value, with any adapter merged.
    """

    def __init__(self, path: str) -> None:
        base, *additions = files.parts(path)
        self.path, self.folder = path, files.fetch(base)
        self.like: dict[str, Tensor] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        self._adapted: dict[str, _Adapter] = {}
        self._rows: dict[str, tuple[str, int]] = {}
        for module, variant in _REFUSED.items():
            if file := self.file_of(module):
                raise UserError(f"policy.path={path} has {file.name}, so it uses {variant}, which is not supported.")
        for file in self._shards():
            for key, like in _index(file):
                name = _usual_name(key)
                if name == key and self._places.get(name, (file,))[0] != file:
                    raise UserError(f"{file} and {self._places[name][0].name} both hold {name}. Remove the stale one.")
                self._add(name, file, key, like)
        for module in SEPARATE:
            if file := self.file_of(module):
                for key, like in _index(file):
                    self._add(f"{module}.{key.removeprefix('module.')}", file, key, like)
        if self.has("action_head.noise_predictor"):
            raise UserError(f"policy.path={path} has a diffusion head, which is not supported.")
        trained = peers.rlinf_weights(Path(additions[-1])) if additions else None
        for adapter in map(files.fetch, additions[:-1] if trained else additions):
            self._adapt(adapter)
            if lerobot.policy_type(adapter):  # It has the config and the statistics that it was trained with.
                self.folder = adapter
        if lerobot.policy_type(self.folder):
            self.rename(lambda name: re.sub(r"^(_groot_)?model\.", "", name))
        self._is_replaced = trained is not None
        if trained:
            self._replace_weights(trained)

    def __getitem__(self, name: str) -> Tensor:
        if name in self._rows:
            table, row = self._rows[name]
            return self[table][row].t()
        value = _read(*self._places[name])
        return merge(value, *self._adapter(name)) if name in self._adapted else value

    def _adapter(self, name: str) -> tuple[Tensor, Tensor, float]:
        file, down, up, scale = self._adapted[name]
        return _read(file, down), _read(file, up), scale

    def take_row(self, table: str, row: int, name: str) -> None:
        """Go on as if it held only one row of a table, transposed, under `name`. The table can still be read."""
        self.like[name], self._rows[name] = self.like.pop(table)[row].t(), (table, row)

    def shape_of(self, name: str) -> torch.Size:
        """Return the stored shape of a tensor, even one that is no longer in `like`."""
        file, key = self._places[name]
        return next(like.shape for stored, like in _index(file) if stored == key)

    def has(self, module: str) -> bool:
        return any(f"{name}.".startswith(f"{module}.") for name in self.like)

    def forget(self, module: str) -> None:
        """Go on as if the checkpoint did not have this module."""
        self.like = {name: like for name, like in self.like.items() if not f"{name}.".startswith(f"{module}.")}

    def rename(self, new_name: Callable[[str], str]) -> None:
        """Go on as if every tensor were stored under another name."""
        self.like = {new_name(name): like for name, like in self.like.items()}
        self._places = {new_name(name): place for name, place in self._places.items()}
        self._adapted = {new_name(name): adapter for name, adapter in self._adapted.items()}

    def has_unmerged_adapter(self) -> bool:
        """Whether the folder has a `lora_adapter` that its weights lack. OFT's authors ship theirs already merged.

        Weights that hold an adapter's change project onto it with a factor near 1, and others with one near 0.
        """
        folder = self.folder / "lora_adapter"
        if self._adapted or self._is_replaced or not (folder / "adapter_model.safetensors").exists():
            return False
        adapted = Checkpoint(f"{self.folder}+{folder}")
        overlap = size = 0.0
        for name in list(adapted._adapted)[:: 1 + len(adapted._adapted) // _PROBED_LAYERS]:
            weight = _read(*adapted._places[name]).float()
            change = merge(torch.zeros_like(weight), *adapted._adapter(name)).float()
            overlap, size = overlap + float((weight * change).sum()), size + float(change.square().sum())
        return overlap < size / 2

    def is_adapted(self, name: str) -> bool:
        return name in self._adapted

    def file_of(self, module: str) -> Path | None:
        found = sorted(self.folder.glob(f"{module}*checkpoint.pt"))
        if len(found) > 1:
            raise UserError(f"{self.folder} has both {found[0].name} and {found[1].name}. Keep one.")
        return found[0] if found else None

    def _add(self, name: str, file: Path, key: str, like: Tensor) -> None:
        self._places[name], self.like[name] = (file, key), like

    def _shards(self) -> list[Path]:
        index = files.read_json(self.folder / "model.safetensors.index.json", optional=True)
        listed = {self.folder / Path(name).name for name in index.get("weight_map", {}).values()}
        found = {file for file in self.folder.glob("*.safetensors") if not lerobot.is_statistics_file(file)}
        shards = sorted(listed | found - {self.folder / "adapter_model.safetensors"})
        if shards and peers.rlinf_weights(self.folder) and len(files.parts(self.path)) == 1:
            raise UserError(
                f"policy.path={self.path} also holds weights that RLinf has trained. To take those, write "
                f"policy.path={self.path}+{self.path}. For the others, move them out."
            )
        if shards:
            return shards
        if (self.folder / "adapter_config.json").exists():
            raise UserError(f"policy.path={self.path} is only an adapter. Write policy.path=BASE+{self.path}.")
        for inner in (self.folder / "pretrained_model", self.folder / "checkpoints/last/pretrained_model"):
            if inner.is_dir():
                raise UserError(f"policy.path={self.path} is a folder of `lerobot-train`. Set policy.path={inner}.")
        run = (self.folder / "run.json").exists()
        hint = f" It is a run: `triga export {self.path} --to DIR` makes a checkpoint of it." if run else ""
        if peers.rlinf_weights(self.folder):
            hint = f" It is RLinf's, so name the model that it started from too: policy.path=BASE+{self.path}."
        raise UserError(f"policy.path={self.path} holds no .safetensors file.{hint}")

    def _adapt(self, folder: Path) -> None:
        """Add a PEFT adapter to the checkpoint. It may also hold whole tensors, which replace the base's."""
        if not (folder / "adapter_config.json").exists() and (folder / "lora_adapter").is_dir():
            folder /= "lora_adapter"
        config, file = files.read_json(folder / "adapter_config.json"), folder / "adapter_model.safetensors"
        if unknown := [key for key in ("use_dora", "alpha_pattern", "fan_in_fan_out") if config.get(key)]:
            raise UserError(f"{folder} is an adapter with {unknown[0]}, and only plain LoRA is supported.")
        alpha, is_stabilised = config.get("lora_alpha", 8), config.get("use_rslora")
        self._add_from_peft(file, lambda _, rank: alpha / (math.sqrt(rank) if is_stabilised else rank))

    def _replace_weights(self, file: Path) -> None:
        """Take all the weights from a checkpoint of RLinf's, with any value head, and any LoRA, which is unmerged.

        It does not record LoRA's alpha. That equals the rank, unless the run went on from an adapter with its own.
        """
        if any(key.startswith("dsrl_") for key, _ in _index(file)):
            raise UserError(f"{file} holds RLinf's DSRL actor, which differs from Triga's. Start from the flow alone.")
        scales = {name: adapter.scale for name, adapter in self._adapted.items()}
        self.like, self._adapted = {}, {}
        self._add_from_peft(file, lambda name, _: scales.get(name, 1.0))

    def _add_from_peft(self, file: Path, scale: Callable[[str, int], float]) -> None:
        """Add a file's whole tensors and its LoRA. `scale` takes the name of an adapted weight, and the rank."""
        stored = dict(_index(file))
        for key in sorted(stored, key=lambda key: ".lora_" in key):
            name = _usual_name(_WRAPPERS.sub("", key))
            if ".lora_" not in key:
                self._add(name, file, key, stored[key])
                continue
            target = name.partition(".lora_")[0] + ".weight"
            down, up = (re.sub(r"\.lora_[AB]\.", f".lora_{matrix}.", key) for matrix in "AB")
            has_both = down != up and down in stored and up in stored
            if not has_both or target not in self.like or not _fits(self.like[target], stored[down], stored[up]):
                raise UserError(f"policy.path={self.path}: the adapter's {key} fits no tensor of the base model.")
            self._adapted[target] = _Adapter(file, down, up, scale(target, len(stored[down])))


def _fits(weight: Tensor, down: Tensor, up: Tensor) -> bool:
    return weight.shape == (len(up), *down.shape[1:])


def _usual_name(key: str) -> str:
    return next((key.replace(old, new) for old, new in _ALIASES.items() if old in key), key)


def _index(file: Path) -> Iterator[tuple[str, Tensor]]:
    if file.suffix == ".pt":
        yield from ((key, tensor.to("meta")) for key, tensor in _unpickle(file).items())
        return
    try:
        with safe_open(files.readable(file), "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                stored = opened.get_slice(key)
                if stored.get_dtype() not in _TYPES:
                    raise UserError(f"{file} holds {key} as {stored.get_dtype()}. Quantised weights are not supported.")
                yield key, torch.empty(stored.get_shape(), dtype=_TYPES[stored.get_dtype()], device="meta")
    except SafetensorError as error:
        raise UserError(f"{file} is damaged or cut short: {error}.") from None


def _read(file: Path, key: str) -> Tensor:
    if file.suffix == ".pt":
        return _unpickle(file)[key]
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)


def _unpickle(file: Path) -> dict[str, Tensor]:
    return _mapped(file, files.readable(file).stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _mapped(file: Path, modified: int) -> dict[str, Tensor]:
    """Map a file's tensors into memory. The last file is kept open, since it may be asked for a thousand in turn."""
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        tensors = None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise UserError(f"{file} is damaged, or holds more than named tensors. Nothing in it was run.")
    return tensors
