"""Finding the families of VLAs. Each is a folder beside this file, whose `FAMILIES` lists its settings classes."""

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from triga_embodied.vla.config import VLAConfig


def _found() -> Iterator[type[VLAConfig]]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.ispkg:
            yield from getattr(importlib.import_module(f"{__package__}.{module.name}"), "FAMILIES", ())


FAMILIES = tuple(_found())
