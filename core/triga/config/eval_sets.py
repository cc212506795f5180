"""The settings of each named evaluation in `eval.sets`: the run's own, with that set's keys put over them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from omegaconf import OmegaConf

from triga.config.base import Config
from triga.config.overrides import assign, choice_classes, flatten, instantiate, parse, to_override, typed_section
from triga.config.schema import validate_values
from triga_envs.errors import UserError, suggest

_SECTIONS = ("env", "data", "eval")
_RESERVED = r"train|info|reward|step_\d+.*"
"""Names that other metrics and folders have."""
_SHARED_WITH_POLICY = ("chunk", "pixels")
"""The keys that a set with another simulator keeps from the run's, because the policy was built for them."""


def configs(config: Config) -> dict[str, Config]:
    """Return each set's settings, by its name. A mistake in any raises a `UserError`."""
    found = {}
    for name, keys in config.eval.sets.items():
        if not re.fullmatch(r"\w[\w-]*", str(name)) or re.fullmatch(_RESERVED, str(name)):
            raise UserError(
                f"eval.sets.{name}: give it a name of letters, digits, _ and -, but not train, info or reward."
            )
        try:
            found[str(name)] = _derive(config, keys)
        except UserError as error:
            raise UserError("\n".join(f"eval.sets.{name}: {line}" for line in str(error).splitlines())) from None
    return found


def shares_environment(config: Config, derived: Config) -> bool:
    """Return whether a set differs only in how it evaluates, and so can use the run's own environments."""
    return replace(derived, eval=config.eval) == config and derived.env_settings == config.env_settings


def any_env_uses_gpu(config: Config) -> bool:
    return any(each.env.uses_gpu for each in (config, *configs(config).values()))


def _derive(config: Config, keys: Any) -> Config:
    if not isinstance(keys, Mapping):
        raise UserError("a set holds settings, as in eval.sets.NAME.env.id=VALUE.")
    given = flatten(keys)
    if stray := [key for key in given if key.partition(".")[0] not in _SECTIONS or key.startswith("eval.sets")]:
        raise UserError(f"{stray[0]} cannot be set here. A set has keys under env, data and eval.")
    simulator = given.pop("env.name", None) or given.pop("env", None) or config.env.name
    base = replace(config, eval=replace(config.eval, sets={}))
    if simulator != config.env.name:
        base = replace(base, env=_other_simulator(config, simulator), eval=replace(base.eval, protocol=None))
    sections = {name: typed_section(getattr(base, name)) for name in _SECTIONS if hasattr(base, name)}
    tree = OmegaConf.create(sections)
    problems = list(assign(tree, {key: parse(to_override(key, value)) for key, value in given.items()}))
    if not problems:
        base = replace(base, **instantiate(tree))
        if simulator != config.env.name:  # The run's own has shrunk already, but for the keys that were typed.
            _shrink_for_smoke(base, given)
        problems = list(validate_values(base)) or list(_validate(base))
    if problems:
        raise UserError("\n".join(problems))
    return base


def _other_simulator(config: Config, name: str) -> Any:
    known = choice_classes("env")
    if str(name) not in known:
        raise UserError(f"env={name} is not a choice. {suggest(str(name), list(known))}")
    kind = known[name]
    shared = (key for key in _SHARED_WITH_POLICY if hasattr(kind, key) and hasattr(config.env, key))
    kept = {key: getattr(config.env, key) for key in shared}
    if kept.get("pixels", False) is None:  # A data set leaves that to the policy.
        kept["pixels"] = config.policy.reads_frames
    return kind(**kept)


def _shrink_for_smoke(config: Config, given: Mapping[str, Any]) -> None:
    for key, limit in config.smoke_limits().items() if config.smoke else ():
        section, _, name = key.partition(".")
        if section == "env" and key not in given:
            setattr(config.env, name, min(getattr(config.env, name) or limit, limit))


def _validate(config: Config) -> Iterator[str]:
    if not config.env.rewarded:
        yield f"env={config.env.name} has no task to succeed at. Give the set a simulator, as in env=metaworld."
    yield from config.validate_evaluation()
    yield from config.env.validate(config)
