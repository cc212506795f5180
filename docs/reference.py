"""Write config.md from the dataclasses: python docs/reference.py"""

import ast
import dataclasses
import inspect
import itertools
import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from triga.config import Config, PlacementConfig, recipes
from triga.config.algorithm import PRESETS
from triga.config.overrides import GROUPS
from triga_reasoning.config.text import TextConfig

HEAD = """# Settings

Every key, with the values that it takes and its default. A recipe may set others, and a run's `config.yaml` has those
in force. `policy`, `env`, `algorithm`, `engine`, `trainer` and `placement` are chosen by name, as in `engine=vllm`, and
each choice's table is complete.
`python docs/reference.py` generates this page.
"""
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a map"}


def notes(kind: type) -> dict[str, str]:
    """The string beneath each field, from the nearest class that has one."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for field, after in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(after.value.value.split())
    return found


def values(hint: Any) -> str:
    """Describe what a field's type and rule allow."""
    if rules := getattr(hint, "__metadata__", ()):
        return rules[0].allowed
    kind = get_args(hint)[0] if isinstance(hint, UnionType) else hint
    return KINDS.get(get_origin(kind) or kind, "text or a list")


def shown(value: Any) -> str:
    if value is None:
        return "unset"
    return "required" if value == "???" else f"`{value if isinstance(value, str) and value else json.dumps(value)}`"


def defaults(name: str, variants: Mapping[str, object]) -> str:
    """Give the commonest default, and then any variants that have another."""
    having: dict[str, list[str]] = {}
    for label, section in variants.items():
        having.setdefault(shown(getattr(section, name)), []).append(label)
    usual, *others = sorted(having, key=lambda default: -len(having[default]))
    return "; ".join([usual, *(f"{default} for {', '.join(having[default])}" for default in others)])


def table(title: str, prefix: str, variants: Mapping[str, object]) -> str:
    """List a section's keys. Its `variants` have the same keys, and may differ in their defaults."""
    section = next(iter(variants.values()))
    described, hints = notes(type(section)), get_type_hints(type(section), include_extras=True)
    lines = [f"\n{title}\n", "| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for name, value in vars(section).items():
        if (
            name not in ("name", "references", "given", "is_stored", "trains")
            and not dataclasses.is_dataclass(value)
            and (prefix or name not in GROUPS)
        ):
            cells = (f"`{prefix}{name}`", values(hints[name]), defaults(name, variants), described.get(name, ""))
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join([*lines, ""])


def page() -> str:
    recipes.shipped()
    store, text = ConfigStore.instance(), TextConfig()
    parts = [HEAD, table("## General", "", {"": Config()}), table("### General, for language models", "", {"": text})]
    for name, section in vars(text).items():
        if name in ("rollout", "eval"):
            parts.append(table(f"## {name}", f"{name}.", {"": getattr(Config(), name)}))
            parts.append(table(f"### {name}, for language models", f"{name}.", {"": section}))
        elif dataclasses.is_dataclass(section):
            only = "" if hasattr(Config(), name) else ", for language models"
            parts.append(table(f"## {name}{only}", f"{name}.", {"": section}))
    parts.append("\n## algorithm\n")
    for kind in dict.fromkeys(map(type, PRESETS.values())):
        presets = {name: preset for name, preset in PRESETS.items() if type(preset) is kind}
        parts.append(table(f"### {', '.join(f'`{name}`' for name in presets)}", "algorithm.", presets))
    parts.append(table("## placement", "placement.", {"": PlacementConfig()}))
    for group in ("trainer", "engine", "policy", "env"):
        parts.append(f"\n## {group}\n")
        for kind in (OmegaConf.get_type(store.load(f"{group}/{name}").node) for name in store.list(group)):
            if kind.__module__.startswith("triga"):
                parts.append(table(f"### `{group}={kind.name}`", f"{group}.", {"": kind()}))
    return "".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(page())
