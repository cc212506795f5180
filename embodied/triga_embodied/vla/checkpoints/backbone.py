"""The config and the tokenizer of a vision-language backbone, which a checkpoint only names. No torch here."""

import shutil
from pathlib import Path
from typing import Any

from triga import UserError, pretrained
from triga_embodied.vla.checkpoints import files

FOLDER = "backbone"
"""Where an export keeps them, so that it opens with no network."""
_FILES = ("config.json", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def find(checkpoint: Path, named: str, given: str | None) -> Path:
    """Return the folder of a checkpoint's backbone. `given` is `policy.tokenizer`."""
    if given:
        place = Path(given).expanduser()
        return place.parent if place.is_file() else pretrained.fetch("policy.tokenizer", given, _FILES)
    if (checkpoint / FOLDER).is_dir():
        return checkpoint / FOLDER
    try:
        return pretrained.fetch("its backbone", named, _FILES)
    except UserError as error:
        raise UserError(
            f"{checkpoint} needs the config and the tokenizer of its backbone, but {error}\nIf that model is gated, "
            "log in with `hf auth login`. Or set policy.tokenizer to a folder or a hub name that has them."
        ) from None


def local_config(path: str, named: str | None) -> dict[str, Any]:
    """Return the config.json of the backbone of `policy.path`, and nothing if it would have to be fetched."""
    return files.local_config(f"{files.parts(path)[0]}/{FOLDER}") or (files.local_config(named) if named else {})


def copy(backbone: Path, export: Path) -> None:
    (export / FOLDER).mkdir()
    for name in _FILES:
        if (backbone / name).exists():
            shutil.copyfile(backbone / name, export / FOLDER / name)
