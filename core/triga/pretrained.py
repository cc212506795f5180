"""Loading from the Hugging Face hub, from ModelScope or from a folder."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from triga_envs.errors import UserError, first_line, pip_install, refuse_unless_allowed

MODELSCOPE = "modelscope:"
_MODEL_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.py")


def validate_path(key: str, path: str, what: str = "model") -> Iterator[str]:
    """Yield what can be told about a model's name without a network: a hub name is `name` or `owner/name`."""
    if Path(path).expanduser().is_file():
        yield f"{key}={path} is a file. Give the folder that holds the {what}."
    elif not Path(path).expanduser().is_dir() and (path.startswith(("/", ".", "~")) or path.count("/") > 1):
        yield f"{key}={path}: there is no such folder."


def fetch(
    key: str, path: str, patterns: Sequence[str] | None = None, *, kind: str = "model", allow: Sequence[str] = ()
) -> Path:
    """Return a model's or a data set's folder.

    From a hub it fetches the files that match `patterns`, unless they are cached. `allow` is `run.allow`.
    """
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    if fault := next(validate_path(key, path), None):
        raise UserError(fault)
    source = _from_modelscope if path.startswith(MODELSCOPE) else _from_hub
    folder, is_verified = source(key, path, tuple(patterns or ()), kind)
    if not is_verified:
        _refuse_gaps(key, path, folder)
        if kind == "dataset":
            reason = f"{key}={path}: the hub is out of reach, and nothing shows that the cached copy has all its files."
            refuse_unless_allowed("cached_data", allow, reason)
    return folder


def cached(path: str) -> Path | None:
    """Return the hub cache's folder for a model, however few of its files are there. No request is made."""
    from huggingface_hub import snapshot_download

    with suppress(Exception):  # It is not there, or is no name on the hub.
        return Path(snapshot_download(path, local_files_only=True, allow_patterns=[]))
    return None


def _from_hub(key: str, path: str, patterns: tuple[str, ...], kind: str) -> tuple[Path, bool]:
    """Fetch files from the Hugging Face hub, with no request if the cache is whole. Also return whether it is.

    The cache is known to be whole only if it has the repository's list of files. Other programs leave none.
    """
    from huggingface_hub import get_cached_repo_tree, snapshot_download

    options: dict[str, Any] = {"repo_type": kind, "allow_patterns": list(patterns) or None}
    with suppress(Exception):  # a partial cache fails in many ways
        get_cached_repo_tree(path, repo_type=kind)
        return Path(snapshot_download(path, local_files_only=True, **options)), True
    try:
        folder = Path(snapshot_download(path, **options))  # It falls back to the cache if the hub is out of reach.
    except Exception as error:  # and so does a network
        reason = first_line(error)
        raise UserError(f"{key}={path} is not a folder, and could not be fetched from the hub: {reason}") from None
    try:
        get_cached_repo_tree(path, repo_type=kind)
    except Exception:
        return folder, False
    return folder, True


def _refuse_gaps(key: str, path: str, folder: Path) -> None:
    """Refuse a cached copy whose numbered files have gaps."""
    numbered = (re.fullmatch(r"(.*?)\d+-of-(\d+).*", str(file.relative_to(folder))) for file in folder.rglob("*-of-*"))
    for (stem, total), count in Counter(match.groups() for match in numbered if match).items():
        if count < int(total):
            raise UserError(
                f"{key}={path}: the hub is out of reach, and the cache has only {count} of the {int(total)} files "
                f"{stem}*. Run this once where the hub can be reached."
            )


@cache
def _from_modelscope(key: str, path: str, patterns: tuple[str, ...], kind: str) -> tuple[Path, bool]:
    """Fetch files from ModelScope. Also return whether they are known to be all.

    Its client cannot tell a whole cache from a part of one, so the cache is only the fallback.
    """
    try:
        from modelscope_hub.compat import snapshot_download
    except ImportError:
        raise UserError(
            f"{key}={path} needs ModelScope's client: {pip_install(sys.executable, 'modelscope-hub')}."
        ) from None
    name, options = path.removeprefix(MODELSCOPE), {"repo_type": kind, "allow_patterns": list(patterns) or None}
    try:
        return Path(snapshot_download(name, **options)), True
    except Exception as error:
        try:
            folder = Path(snapshot_download(name, local_files_only=True, **options))
        except Exception:
            raise UserError(f"{key}={path} could not be fetched from ModelScope: {first_line(error)}") from None
    return folder, False


def source(key: str, path: str) -> str:
    """Return what a library that knows only folders and the Hugging Face hub takes for this model."""
    return str(fetch(key, path, _MODEL_FILES) if path.startswith(MODELSCOPE) else Path(path).expanduser())


def load(loader: Any, key: str, path: str, **options: Any) -> Any:
    """Call `loader.from_pretrained`, with no request if the files are cached, and without running the checkpoint's
    code.
    """
    from safetensors import SafetensorError
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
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
