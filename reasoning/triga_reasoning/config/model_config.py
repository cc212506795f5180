"""A model's config.json, read without importing torch or transformers."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from triga import UserError, pretrained

UNREADABLE = (OSError, ValueError, KeyError, UserError)
"""What a file raises that is out of reach, or of another layout than Llama's."""


def read_model_config(path: str, *, fetch: bool = True) -> dict[str, Any]:
    if fetch and path.startswith(pretrained.MODELSCOPE):
        path = str(pretrained.fetch("policy.path", path, ["config.json"]))
    if Path(path).expanduser().is_dir():
        return json.loads((Path(path).expanduser() / "config.json").read_bytes())
    from huggingface_hub import hf_hub_download

    with suppress(OSError):
        return json.loads(Path(hf_hub_download(path, "config.json", local_files_only=True)).read_bytes())
    return json.loads(Path(hf_hub_download(path, "config.json", local_files_only=not fetch)).read_bytes())


def count_experts(model: Mapping[str, Any]) -> int:
    return next((model[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if model.get(key)), 0)
