"""Cheap fingerprints of the files that a run's settings name, which show whether those have changed or only moved."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from triga import pretrained

_READ_WHOLE = 64 * 2**20
"""The most bytes that are read whole. Above that, a fingerprint covers each file's name and size, and samples."""
_SAMPLES, _SAMPLE_BYTES, _MOST_SAMPLED_FILES = 4096, 4096, 256


def of_contents(place: str) -> str | None:
    """Return the fingerprint of a file or a folder, or None if there is none there."""
    path = Path(place).expanduser()
    try:
        if path.is_dir():
            return _digest(_files_under(path), path)
        return _digest([path], path) if path.is_file() else None
    except OSError:  # Whatever reads these files for the run says what is wrong with them.
        return None


def of_weights(place: str) -> str | None:
    """Return the fingerprint of a model's weights, in a folder or the hub's cache, or None if not all are there."""
    try:
        folder = Path(place).expanduser() if Path(place).expanduser().is_dir() else pretrained.cached(place)
        if folder is None:
            return None
        tensors = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        for index in folder.glob("*.safetensors.index.json"):
            if not all((folder / shard).exists() for shard in json.loads(index.read_bytes())["weight_map"].values()):
                return None
        return _digest([*tensors, *sorted(folder.glob("*_checkpoint.pt"))], folder) if tensors else None
    except (OSError, ValueError, KeyError):
        return None


def of_model_settings(place: str) -> str | None:
    """Return the fingerprint of a local model's config, tokenizer and chat template. A hub's cache may lack some."""
    folder = Path(place).expanduser()
    try:
        paths = sorted(path for kind in ("json", "jinja", "model") for path in folder.glob(f"*.{kind}"))
        return _digest(paths, folder) if paths else None
    except OSError:
        return None


def _files_under(folder: Path) -> list[Path]:
    """List the files in a folder, at any depth.

    Hidden files, Python's caches and run folders are left out, since they change by themselves.
    """
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        folders[:] = [name for name in folders if not Path(parent, name, "run.json").exists()]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.is_file())


def _digest(paths: Sequence[Path], root: Path) -> str:
    sizes = {path: path.stat().st_size for path in paths}
    digest = hashlib.sha256(json.dumps([(str(path.relative_to(root)), sizes[path]) for path in paths]).encode())
    if sum(sizes.values()) <= _READ_WHOLE:
        for path in paths:
            digest.update(path.read_bytes())
        return digest.hexdigest()[:16]
    sampled = paths[:: 1 + len(paths) // _MOST_SAMPLED_FILES]
    samples_each = _SAMPLES // len(sampled)
    for path in sampled:
        with path.open("rb", buffering=0) as file:
            for sample in range(samples_each):
                file.seek(sizes[path] * sample // samples_each)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
