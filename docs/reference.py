"""Write config.md from the dataclasses: python docs/reference.py"""

import ast
import dataclasses
import inspect
import itertools
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from triga import recipes
from triga.algorithms.config import PRESETS
from triga.config import Config
from triga.overrides import GROUPS
from triga_reasoning.config import TextConfig

HEAD = """# Settings

Every key, with its default. A recipe may set others: a run's `config.yaml` has those in force.
`python docs/reference.py` generates this page from the dataclasses.
The defaults under `algorithm` are those of `ppo`; see the
[presets](concepts.md#algorithms).
"""


def notes(kind: type) -> dict[str, str]:
    """The string beneath each field, from the nearest class that has one."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for field, after in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(after.value.value.split())
    return found


def rows(prefix: str, section: object) -> Iterator[str]:
    described = notes(type(section))
    for name, value in vars(section).items():
        if name != "name" and not dataclasses.is_dataclass(value) and (prefix or name not in GROUPS):
            default = (
                "required"
                if value == "???"
                else f"`{value if isinstance(value, str) and value else json.dumps(value)}`"
            )
            yield (
                "| "
                + " | ".join(
                    cell.replace("|", "\\|") for cell in (f"`{prefix}{name}`", default, described.get(name, ""))
                )
                + " |"
            )


def table(title: str, lines: list[str]) -> str:
    return "\n".join([f"\n{title}\n", "| Key | Default | Meaning |\n|---|---|---|", *lines, ""]) if lines else ""


def page() -> str:
    recipes.shipped()
    store, text = ConfigStore.instance(), TextConfig()
    parts = [HEAD, table("## General", list(rows("", text)))]
    for name, section in vars(text).items():
        if dataclasses.is_dataclass(section):
            only = "" if hasattr(Config(), name) else ", for language models"
            parts.append(table(f"## {name}{only}", list(rows(f"{name}.", section))))
    parts.append(table("## algorithm", list(rows("algorithm.", PRESETS["ppo"]))))
    for group in ("placement", "trainer", "engine", "policy", "env"):
        choices = [OmegaConf.get_type(store.load(f"{group}/{name}").node) for name in store.list(group)]
        shipped = {kind: kind() for kind in choices if kind.__module__.startswith("triga")}
        listed = {choice.name: list(rows(f"{group}.", choice)) for choice in shipped.values()}
        users: dict[str, list[str]] = {}
        for name, lines in listed.items():
            for line in lines:
                users.setdefault(line, []).append(name)
        parts.append(f"\n## {group}\n")
        for names in sorted(dict.fromkeys(map(tuple, users.values())), key=len, reverse=True):
            title = "Every choice" if len(names) == len(listed) else ", ".join(f"`{group}={name}`" for name in names)
            parts.append(table(f"### {title}", [line for line, having in users.items() if tuple(having) == names]))
    return "".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(page())
