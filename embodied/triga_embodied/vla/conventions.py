"""The image and action conventions that an export or a checkpoint records, which override a recipe's."""

from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from triga import peers
from triga.config import Config
from triga.config.overrides import literal
from triga.config.schema import validate_values
from triga.results import exports
from triga_embodied.validation import warn_of_absent_cameras
from triga_embodied.vla.checkpoints.conventions import ConventionFiles
from triga_embodied.vla.checkpoints.files import parts, read_json
from triga_embodied.vla.config import MAX_CAMERA_COUNT, VLAConfig
from triga_envs.adapters.cameras import in_reading_order, observation_keys
from triga_envs.errors import UserError, first_line


def with_recorded_conventions(
    settings: VLAConfig, config: Config, folder: Path, observations: Collection[str] | None = None
) -> VLAConfig:
    """Return the settings with those that `folder` records. `observations` are the environment's keys, if known."""
    if settings.conventions != "checkpoint":
        return settings
    if peers.rlinf_weights(Path(parts(settings.path)[-1])) and getattr(settings, "value_from", None) == "prefix":
        padded: dict[str, Any] = {"value_from": "padded_prefix"}  # That is what RLinf's critic has learned from.
        _refuse_overruled(settings, padded, config.given)
        settings = replace(settings, **padded)
    card = exports.read_card(folder)
    files = settings.read_files(folder) if (folder / "config.json").exists() else None
    if card:
        recorded, source = _of_export(settings, card["policy"], observations), folder / exports.CARD
    elif files:
        recorded, source = _of_files(settings, files, observations), folder / "config.json"
    else:
        _check_horizon(settings, config, folder)
        return settings
    _refuse_overruled(settings, recorded, config.given)
    if files and _is_default(settings, "denoise_steps"):
        recorded["denoise_steps"] = files.denoise_steps
    return _overlaid(settings, recorded, source)


def _is_default(settings: VLAConfig, key: str) -> bool:
    return hasattr(settings, key) and getattr(settings, key) == getattr(type(settings), key)


def _of_export(settings: VLAConfig, stored: dict[str, Any], observations: Collection[str] | None) -> dict[str, Any]:
    """Return an export's conventions. Its instruction is taken only if there is no other."""
    if (name := stored.get("name")) != settings.name:
        raise UserError(
            f"policy.path={settings.path} is an export of policy={name}, and not of policy={settings.name}. "
            "To read its weights all the same, set policy.conventions=config."
        )
    keys = list(settings.exported_keys)
    if settings.instruction is None and observations is not None and "instruction" not in observations:
        keys.append("instruction")
    return {key: stored[key] for key in keys if key in stored}


def _of_files(settings: VLAConfig, files: ConventionFiles, observations: Collection[str] | None) -> dict[str, Any]:
    """Return a checkpoint's own conventions. Its cameras are matched unless `policy.camera_keys` is set."""
    recorded = {key: value for key, value in files.conventions().items() if hasattr(settings, key)}
    if settings.statistics != "checkpoint":  # It is being adapted to another robot, which may need others.
        chosen = [key for key in ("horizon", "normalize") if not _is_default(settings, key)]
        recorded = {key: value for key, value in recorded.items() if key not in chosen}
    if settings.camera_keys or not files.camera_names():
        return recorded

    offered = observation_keys(MAX_CAMERA_COUNT) if observations is None else in_reading_order(observations)
    if not _is_default(settings, "cameras"):
        offered = offered[: settings.cameras]
    matched = files.match_cameras(offered)
    keys = [key for key in matched.values() if key]
    if observations is not None and keys:
        warn_of_absent_cameras(settings.path, [name for name, key in matched.items() if key is None])
    if keys == observation_keys(min(len(keys), MAX_CAMERA_COUNT)):
        return recorded | {"cameras": max(1, len(keys))}
    return recorded | {"camera_keys": keys}


def _overlaid(settings: VLAConfig, recorded: dict[str, Any], source: Path) -> VLAConfig:
    try:
        merged: Any = OmegaConf.to_object(OmegaConf.merge(type(settings), literal(asdict(settings) | recorded)))
    except OmegaConfBaseException as error:
        raise UserError(f"{source} is damaged: {first_line(error)}.") from None
    if fault := next(validate_values(merged, "policy."), None):
        raise UserError(f"{source} is damaged: {fault}")
    return merged


def _refuse_overruled(settings: VLAConfig, recorded: dict[str, Any], given: Collection[str]) -> None:
    """Refuse to overrule what the user has asked for. A shipped recipe's conventions give way without a word."""
    overruled = [
        f"policy.{key}={value} (not {mine})"
        for key, value in recorded.items()
        if f"policy.{key}" in given and key != "cameras"
        if (mine := getattr(settings, key)) not in (value, None) and f"{mine}_no_noops" != value
    ]
    if overruled:
        raise UserError(
            f"{settings.path} brings its own {', '.join(overruled)}. Leave yours out, or to keep them, set "
            "policy.conventions=config."
        )


def _check_horizon(settings: VLAConfig, config: Config, folder: Path) -> None:
    """Refuse a recipe's horizon if openpi's converter has noted another. Either may be the stale one."""
    noted = read_json(folder / "config.json", optional=True).get("action_horizon")
    if noted not in (None, settings.action_horizon) and not config.is_chosen("policy.horizon"):
        raise UserError(
            f"{settings.path} says that it was trained with a horizon of {noted}, and the recipe has "
            f"policy.horizon={settings.action_horizon}. Say which is right, as in policy.horizon={noted}."
        )
