"""The image and action conventions that an export records, which hold over those of a recipe."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from triga.config.overrides import literal
from triga.config.schema import validate_values
from triga.run import exports
from triga_embodied.vla.config import VLAConfig
from triga_envs.errors import UserError, first_line

log = logging.getLogger("triga.vla")


def with_recorded_conventions(settings: VLAConfig, folder: Path, env_has_instruction: bool = True) -> VLAConfig:
    """Return the settings with those of the export in `folder`. Its instruction is taken only if there is no other."""
    card = exports.read_card(folder) if settings.conventions == "checkpoint" else None
    if card is None:
        return settings
    if (name := card["policy"].get("name")) != settings.name:
        raise UserError(
            f"policy.path={settings.path} is an export of policy={name}, and not of policy={settings.name}. "
            "To read its weights all the same, set policy.conventions=config."
        )
    keys = list(settings.exported_keys)
    if settings.instruction is None and not env_has_instruction:
        keys.append("instruction")
    recorded = {key: card["policy"][key] for key in keys if key in card["policy"]}
    try:
        merged: Any = OmegaConf.to_object(OmegaConf.merge(type(settings), literal(asdict(settings) | recorded)))
    except OmegaConfBaseException as error:
        raise UserError(f"{folder / exports.CARD} is damaged: {first_line(error)}.") from None
    if fault := next(validate_values(merged, "policy."), None):
        raise UserError(f"{folder / exports.CARD} is damaged: {fault}")
    overruled = [
        f"policy.{key}={value} (not {mine})"
        for key, value in recorded.items()
        if (mine := getattr(settings, key)) not in (value, None) and f"{mine}_no_noops" != value
    ]
    if overruled:
        log.warning(f"{settings.path} brings its own {', '.join(overruled)}. policy.conventions=config ignores them.")
    return merged
