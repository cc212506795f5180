"""Finding a checkpoint's files, and reading the small ones. Nothing here imports torch."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from triga import peers, pretrained
from triga_envs import UserError
from triga_envs.errors import refuse_lfs_pointer

_WANTED = ("*.json", "*.safetensors", "*_checkpoint.pt", "*.model", "*.py", "params/_METADATA")
"""The Python files are only ever copied into an export, where the authors' loaders want them."""


def parts(path: str) -> list[str]:
    """Split `BASE+ADAPTER` into its paths. A checkpoint of RLinf's may follow, and a folder's name may hold a plus."""
    if "+" not in path or Path(path).expanduser().exists():
        return [path]
    splits = [[path[:at], path[at + 1 :]] for at, character in enumerate(path) if character == "+"]
    if trained := next((split for split in splits if peers.rlinf_weights(Path(split[1]))), None):
        return [*parts(trained[0]), trained[1]]
    return max(splits, key=lambda split: sum(Path(part).expanduser().is_dir() for part in split))


def validate(path: str) -> Iterator[str]:
    if path.startswith("gs://"):
        yield _orbax(path)
        return
    for part in parts(path):
        if part != path and peers.rlinf_weights(Path(part)):
            continue
        yield from pretrained.validate_path("policy.path", part) if part else [f"policy.path={path} lacks a name."]
        if part and is_orbax(Path(part).expanduser()):
            yield _orbax(part)


def fetch(path: str) -> Path:
    """Return a checkpoint's folder. `OWNER/NAME:FOLDER` is one folder of a model on the hub."""
    inside = None if Path(path).expanduser().is_dir() else re.fullmatch(r"(.+/.+):([\w.-]+)", path)
    name, subfolder = inside.groups() if inside else (path, "")
    folder = pretrained.fetch("policy.path", name, [str(Path(subfolder, pattern)) for pattern in _WANTED]) / subfolder
    if not folder.is_dir():
        raise UserError(f"policy.path={path}: {name} has no folder {subfolder}.")
    if is_orbax(folder):
        raise UserError(_orbax(str(folder)))
    return folder


def is_orbax(folder: Path) -> bool:
    marks = (place / name for place in (folder, folder / "params") for name in ("_METADATA", "manifest.ocdbt"))
    return any(mark.exists() for mark in marks) and not any(folder.glob("*.safetensors"))


def _orbax(path: str) -> str:
    fetched = "With that folder fetched to DIR, convert" if path.startswith("gs://") else "Convert"
    source = "DIR" if path.startswith("gs://") else path.rstrip("/").removesuffix("/params")
    return (
        f"policy.path={path} is a JAX (Orbax) checkpoint. {fetched} it in a checkout of openpi, where NAME is its "
        "training config, such as pi0_libero or pi05_libero:\n"
        f"  uv run examples/convert_jax_model_to_pytorch.py --checkpoint_dir {source} --config_name NAME "
        f"--output_path OUT && cp -r {source}/assets OUT/\n"
        "For π0.5 the folder's path must contain pi05. Then set policy.path=OUT."
    )


def readable(file: Path) -> Path:
    """Return the file, if it is there and is not a stand-in for one."""
    try:
        refuse_lfs_pointer(file)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    return file


def read_json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not file.exists():
        return {}
    try:
        contents = json.loads(readable(file).read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(contents, dict):
        raise UserError(f"{file} must hold a JSON object.")
    return contents


def local_config(path: str) -> dict[str, Any]:
    """Return the config.json of `policy.path` if that is a folder, and nothing if it would have to be fetched."""
    return read_json(Path(parts(path)[0]).expanduser() / "config.json", optional=True)


def write_json(file: Path, contents: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(contents, indent=2) + "\n", "utf-8")
