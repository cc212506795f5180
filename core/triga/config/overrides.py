"""Settings typed as key=value: parsing them, sweeping over them, and putting them into a typed config."""

import itertools
import numbers
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast, get_args, get_type_hints

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from triga import peers
from triga_envs.errors import UserError, first_line, suggest

GROUPS = ("policy", "env", "algorithm", "engine", "trainer", "placement")
"""The sections that are chosen by name."""


_ITEM = re.compile(r"""\s*(?:'[^']*'|"[^"]*")\s*(?=[\]},]|$)|[^\[\]{},]+""")
"""One item of a list, a dictionary or a sweep, with its quotes if it has any."""


def parse(text: str, *, sweeping: bool = False) -> Override:
    """Parse one key=value override.

    Hydra's grammar takes few characters without quotes, so what it refuses is tried again with quotes added.

    A list, a dictionary or a sweep gets them around each item that needs them, and any other value around the whole.
    """
    key, equals, value = text.partition("=")
    several = value.startswith(("[", "{")) and value.endswith(("]", "}"))
    attempts = [text]
    if several or (sweeping and "," in value):
        attempts.append(f"{key}={_ITEM.sub(lambda item: _quoted_item(item[0], value.startswith('{')), value)}")
    attempts.append(f"{key}={_quoted(value)}")
    for attempt in attempts if equals or text.startswith("~") else []:
        if override := _parsed(attempt):
            override.input_line = text
            return override
    raise UserError(f"{text} is not a setting. Write key=value, as in run.steps=10.")


def to_override(key: str, value: Any) -> str:
    """Write a Python value as key=value."""
    return f"{key}={_written(key, value)}"


def _written(key: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, numbers.Real):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return _quoted(os.fspath(value))
    if isinstance(value, list | tuple):
        return f"[{','.join(_written(key, each) for each in value)}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{name}:{_written(key, each)}' for name, each in value.items())}}}"
    raise UserError(f"{key} is a {type(value).__name__}. A setting is a number, a text, a list, a dictionary or None.")


def choice_classes(group: str) -> dict[str, Any]:
    """Return the config class of each choice that a group has so far, by its name."""
    store = ConfigStore.instance()
    return {
        name.removesuffix(".yaml"): OmegaConf.get_type(store.load(f"{group}/{name}").node) for name in store.list(group)
    }


def typed_keys(overrides: Iterable[str]) -> set[str]:
    """Return the dotted keys that these overrides set."""
    return {parse(override).key_or_group for override in overrides}


def _parsed(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        return None


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quoted_item(item: str, in_dictionary: bool) -> str:
    name, colon, value = item.partition(":") if in_dictionary and ":" in item else ("", "", item)
    return item if not value.strip() or _parsed(f"key={value}") else f"{name}{colon}{_quoted(value.strip())}"


def literal(value: Any) -> Any:
    """Escape every `${` in a value, so that OmegaConf keeps it as text and does not look for a key of that name."""
    return _map_strings(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def _literal_unless_key(value: Any, tree: DictConfig) -> Any:
    """Keep `${run.seed}` and `${oc.env:HOME}` as references, and escape any other `${`, such as LaTeX's `${x}$`."""
    starts = "|".join([r"\.", r"\w[\w.]*:", *(rf"{name}[.}}]" for name in map(str, tree))])
    return _map_strings(value, lambda text: re.sub(rf"(?<!\\)\$\{{(?!{starts})", r"\\${", text))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def typed_section(section: Any) -> DictConfig:
    """Return a section's dataclass as a tree that `assign` can change."""
    return OmegaConf.structured(type(section)(**literal(asdict(section))))


def forget_unset_variables(tree: DictConfig, kept: str) -> None:
    """Let settings outside the section `kept` do without the environment variables that they read."""
    for key, written in flatten(cast(dict, OmegaConf.to_container(tree))).items():
        if "${" in str(written) and not key.startswith(f"{kept}."):
            try:
                value = OmegaConf.select(tree, key)
                if OmegaConf.is_config(value):
                    OmegaConf.to_container(value, resolve=True)
            except InterpolationResolutionError:
                is_text = _field(tree, key)[0] not in (int, float, bool, int | None, float | None, bool | None)
                OmegaConf.update(tree, key, literal(written) if is_text else _unset_value(tree, key), merge=False)


def instantiate(tree: DictConfig) -> Any:
    """Return the dataclass that a typed tree describes."""
    try:
        return OmegaConf.to_object(tree)
    except OmegaConfBaseException as error:
        if unset := re.search(r"Environment variable '(\w+)' not found", str(error)):
            raise UserError(f"{error.full_key} reads the environment variable {unset[1]}, which is not set.") from None
        hint = " To keep ${ as text, write \\${." if isinstance(error, InterpolationResolutionError) else ""
        raise UserError(f"{error.full_key}: {first_line(error)}.{hint}") from None


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Return every combination of the overrides' values, as in `optim.lr=1e-4,3e-4 run.seed=range(3)`."""
    axes = []
    for override in (parse(text, sweeping=True) for text in overrides):
        if not override.is_sweep_override():
            axes.append([str(override.input_line)])
        elif override.is_discrete_sweep():
            axes.append([f"{override.key_or_group}={value}" for value in override.sweep_string_iterator()])
        else:
            raise UserError(f"{override.input_line} has no list of values to sweep over.")
    return [list(combination) for combination in itertools.product(*axes)]


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested settings into one dictionary with dotted keys."""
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
        value = None if override.is_delete() else _literal_unless_key(override.value(), tree)
        if key in (f"{group}.name" for group in GROUPS):
            yield f"{key} cannot be set. Choose with {key.removesuffix('.name')}={value}."
            continue
        if re.fullmatch(r"eval\.sets\.[^.]+\.env", key) and isinstance(value, str):
            key = f"{key}.name"  # which leaves room for the simulator's other keys
        inside = [name for name in known if name.startswith(f"{key}.")]
        try:
            if override.is_delete() and _is_free_form(tree, key):
                parent, _, name = key.rpartition(".")
                section = OmegaConf.select(tree, parent, default=DictConfig({}))
                with open_dict(section):
                    section.pop(name, None)
            elif value == {} and _is_free_form(tree, f"{key}.any"):
                OmegaConf.update(tree, key, {}, merge=False)
            elif _is_free_form(tree, key):
                OmegaConf.update(tree, key, value, force_add=True)
            elif isinstance(value, dict) and _is_free_form(tree, f"{key}.any"):
                with open_dict(OmegaConf.select(tree, key)):
                    OmegaConf.update(tree, key, value)
            elif inside and not isinstance(value, dict):
                yield f"{key} is a section. Set one of its keys, such as {inside[0]}."
            elif key in known or inside:
                # The field's type reads a number from its text, so that run.dir=2026_01 stays as it was typed.
                typed = str(override.input_line).partition("=")[2].strip()
                if override.is_delete():
                    value = _unset_value(tree, key)
                elif isinstance(value, int | float) or (isinstance(value, list | dict) and _takes_text(tree, key)):
                    value = _literal_unless_key(typed, tree)
                OmegaConf.update(tree, key, value)
            else:
                leaf = key.rpartition(".")[2].replace("learning_rate", "lr")
                same_leaf = [name for name in known if name.rpartition(".")[2] == leaf]
                hint = f"Did you mean {' or '.join(same_leaf)}?" if same_leaf else suggest(key, settable)
                yield f"{key} is not a key. {other_choices(key) or peers.hint_for_key(key) or hint}"
        except (OmegaConfBaseException, ValueError) as error:
            yield f"{key}={value}: {first_line(error)}."


def _field(tree: DictConfig, key: str) -> tuple[Any, Any]:
    """Return a setting's type and its default. Both are None inside a plain dictionary."""
    parent, _, name = key.rpartition(".")
    section = OmegaConf.get_type(OmegaConf.select(tree, parent))
    return get_type_hints(section).get(name), getattr(section, name, None)


def _takes_text(tree: DictConfig, key: str) -> bool:
    return _field(tree, key)[0] in (str, str | None)


def _unset_value(tree: DictConfig, key: str) -> Any:
    """Return the value that `~key` gives: null where that is allowed, and otherwise the default."""
    kind, default = _field(tree, key)
    return None if kind is Any or type(None) in get_args(kind) else default


def other_choices(key: str) -> str:
    """Say which other choices of its section have this key. It is empty if none has."""
    store, (group, _, name) = ConfigStore.instance(), key.partition(".")
    having = [c for c in store.list(group) if name in list(store.load(f"{group}/{c}").node)] if group in GROUPS else []
    choices = " or ".join(f"{group}={choice.removesuffix('.yaml')}" for choice in having[:3])
    return choices and f"It belongs to {choices}."


def _is_free_form(tree: DictConfig, key: str) -> bool:
    """Whether the key lies inside a plain dictionary, such as `env.kwargs`."""
    parents = itertools.accumulate(key.split(".")[:-1], "{}.{}".format)
    nodes = (OmegaConf.select(tree, parent) for parent in parents)
    return any(isinstance(node, DictConfig) and OmegaConf.get_type(node) is dict for node in nodes)
