"""Loading from the Hugging Face hub, from ModelScope or from a folder."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from triga_envs.errors import UserError, first_line, pip_install

MODELSCOPE = "modelscope:"
_MODEL_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.py")


def path_faults(key: str, path: str) -> Iterator[str]:
    """What can be told about a model's name without a network: a hub name is `name` or `owner/name`."""
    if Path(path).expanduser().is_file():
        yield f"{key}={path} is a file. Give the folder that holds the model."
    elif not Path(path).expanduser().is_dir() and (path.startswith(("/", ".", "~")) or path.count("/") > 1):
        yield f"{key}={path}: there is no such folder."


def fetch(key: str, path: str, patterns: Sequence[str] | None = None, *, kind: str = "model") -> Path:
    """A folder as it is, or else the hub's files that match `patterns`, with no request if they are cached."""
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    if fault := next(path_faults(key, path), None):
        raise UserError(fault)
    if path.startswith(MODELSCOPE):
        return _from_modelscope(key, path, tuple(patterns or ()), kind)
    from huggingface_hub import snapshot_download

    options: dict[str, Any] = {"repo_type": kind, "allow_patterns": patterns and list(patterns)}
    with suppress(Exception):  # a partial cache fails in many ways
        return Path(snapshot_download(path, local_files_only=True, **options))
    try:
        return Path(snapshot_download(path, **options))
    except Exception as error:  # and so does a network
        reason = first_line(error)
        raise UserError(f"{key}={path} is not a folder, and could not be fetched from the hub: {reason}") from None


@cache
def _from_modelscope(key: str, path: str, patterns: tuple[str, ...], kind: str) -> Path:
    """Its client cannot tell a whole cache from a part of one, so the cache is only the fallback."""
    try:
        from modelscope_hub.compat import snapshot_download
    except ImportError:
        raise UserError(
            f"{key}={path} needs ModelScope's client: {pip_install(sys.executable, 'modelscope-hub')}."
        ) from None
    name, options = path.removeprefix(MODELSCOPE), {"repo_type": kind, "allow_patterns": list(patterns) or None}
    try:
        return Path(snapshot_download(name, **options))
    except Exception as error:
        with suppress(Exception):
            return Path(snapshot_download(name, local_files_only=True, **options))
        raise UserError(f"{key}={path} could not be fetched from ModelScope: {first_line(error)}") from None


def source(key: str, path: str) -> str:
    """What a library that knows only folders and the Hugging Face hub takes for this model."""
    return str(fetch(key, path, _MODEL_FILES) if path.startswith(MODELSCOPE) else Path(path).expanduser())


def load(loader: Any, key: str, path: str, **options: Any) -> Any:
    """`loader.from_pretrained`, with no request if the files are cached, and none of the checkpoint's code run."""
    from safetensors import SafetensorError
    from transformers.utils import logging

    logging.disable_progress_bar()
    options.setdefault("trust_remote_code", False)
    place = source(key, path)
    try:
        try:
            return loader.from_pretrained(place, local_files_only=True, **options)
        except Exception:  # a partial cache fails in many ways
            return loader.from_pretrained(place, **options)
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        reason = first_line(error).replace("trust_remote_code=True", "policy.trust_remote_code=true")
        where = "that folder" if Path(place).is_dir() else "the hub, and is not a folder. Check its spelling"
        raise UserError(f"{key}={path} could not be loaded from {where}.\ntransformers says: {reason}") from None
