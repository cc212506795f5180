"""Settings typed as key=value: parsing them, sweeping over them, and putting them into a typed config."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from triga_envs.errors import UserError, first_line, suggest

GROUPS = ("policy", "env", "algorithm", "engine", "trainer", "placement")
"""The sections that are chosen by name."""


def parse(text: str) -> Override:
    key, equals, value = text.partition("=")
    parser = OverridesParser.create()
    # A path may hold characters that Hydra's grammar reserves, so what does not parse is tried as a string.
    quoted = value.replace("'", "\\'")
    for attempt in [text, f"{key}='{quoted}'"] if equals or text.startswith("~") else []:
        try:
            return parser.parse_overrides([attempt])[0]
        except HydraException:
            continue
    raise UserError(f"{text} is not a setting. Write key=value, as in run.steps=10.")


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Every combination of the overrides' values, as in `optim.lr=1e-4,3e-4 run.seed=range(3)`."""
    axes = []
    for override in map(parse, overrides):
        if not override.is_sweep_override():
            axes.append([str(override.input_line)])
        elif override.is_discrete_sweep():
            axes.append([f"{override.key_or_group}={value}" for value in override.sweep_string_iterator()])
        else:
            raise UserError(f"{override.input_line} has no list of values to sweep over.")
    return [list(combination) for combination in itertools.product(*axes)]


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat


def assign(tree: DictConfig, overrides: Mapping[str, Override]) -> Iterator[str]:
    """Set values in the typed tree, yielding a message for each that does not fit. A leading + forces nothing."""
    known = flatten(cast(dict, OmegaConf.to_container(tree)))
    settable = [name.removesuffix(".name") for name in known]
    for key, override in overrides.items():
        value = None if override.is_delete() else override.value()
        if key in (f"{group}.name" for group in GROUPS):
            yield f"{key} cannot be set. Choose with {key.removesuffix('.name')}={value}."
            continue
        inside = [name for name in known if name.startswith(f"{key}.")]
        try:
            if override.is_delete() and _is_free_form(tree, key):
                parent, _, name = key.rpartition(".")
                section = OmegaConf.select(tree, parent, default=DictConfig({}))
                with open_dict(section):
                    section.pop(name, None)
            elif value == {} and _is_free_form(tree, f"{key}.any"):
                OmegaConf.update(tree, key, {}, merge=False)
            elif key not in known and _is_free_form(tree, key):
                OmegaConf.update(tree, key, value, force_add=True)
            elif inside and not isinstance(value, dict):
                yield f"{key} is a section. Set one of its keys, such as {inside[0]}."
            elif key in known or inside:
                # The field's type reads a number from its text, so that run.dir=2026_01 stays as it was typed.
                typed = str(override.input_line).partition("=")[2].strip()
                OmegaConf.update(tree, key, typed if isinstance(value, int | float) else value)
            else:
                same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
                hint = f"Did you mean {' or '.join(same_leaf)}?" if same_leaf else suggest(key, settable)
                yield f"{key} is not a key. {_other_choices(key) or hint}"
        except (OmegaConfBaseException, ValueError) as error:
            yield f"{key}={value}: {first_line(error)}."


def _other_choices(key: str) -> str:
    store, (group, _, name) = ConfigStore.instance(), key.partition(".")
    having = [c for c in store.list(group) if name in list(store.load(f"{group}/{c}").node)] if group in GROUPS else []
    choices = " or ".join(f"{group}={choice.removesuffix('.yaml')}" for choice in having[:3])
    return choices and f"It belongs to {choices}."


def _is_free_form(tree: DictConfig, key: str) -> bool:
    """Whether the key lies inside a plain dictionary, such as `env.kwargs`."""
    parents = itertools.accumulate(key.split(".")[:-1], "{}.{}".format)
    nodes = (OmegaConf.select(tree, parent) for parent in parents)
    return any(isinstance(node, DictConfig) and OmegaConf.get_type(node) is dict for node in nodes)
