"""Write the manual's generated pages, under docs/reference/: python docs/reference.py

settings.md comes from the dataclasses, recipes.md from the recipes and `HAS_RUN`, api.md from `API`, and rlinf.md
from the converter.
"""

import ast
import dataclasses
import fnmatch
import importlib
import inspect
import itertools
import json
import statistics
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from triga.config import Config, PlacementConfig, recipes
from triga.config.algorithm import PRESETS
from triga.config.overrides import GROUPS
from triga_embodied.rlinf.keys import RLINF
from triga_reasoning.config.text import TextConfig

FOLDER = Path(__file__).with_name("reference")

API = {
    "triga.train": "",
    "triga.Run": "__init__ metrics evaluate export",
    "triga.load_policy": "",
    "triga.UserError": "",
    "triga.RunError": "",
    "triga.cli.main": "",
    "triga.cli.train_script": "",
    "triga_embodied.gaussian.GaussianPolicy": "__init__ outputs prepare predict blocks build_q_encoder",
    "triga_embodied.config.OwnConfig": "width log_std",
    "triga.policy.Policy": "max_tokens act encode score blocks",
    "triga.policy.Decisions": "chunks inputs lengths tokens",
    "triga.capabilities.KeepsStatistics": "adapt",
    "triga.capabilities.HasMeasurements": "measurements",
    "triga.ragged.Ragged": "values offsets of",
    "triga.seeds.key": "",
    "triga.seeds.uniform": "",
    "triga.seeds.normal": "",
    "triga.algorithms.Algorithm": "__init__ scoring networks optimizers buffer train_step",
    "triga.algorithms.Learner": "lr_scale loader minibatches score update",
    "triga.algorithms.Scoring": "temperature entropy values",
    "triga.algorithms.Scores": "logprob value entropy",
    "triga.algorithms.Batch": "episodes decisions actions tokens select",
    "triga.algorithms.Batch:episodes": "group total_reward",
    "triga.algorithms.MicrobatchLoader": "lengths",
    "triga.algorithms.Optimizer": "__init__ step",
    "triga.algorithms.ReplayBuffer": "__init__ append draw rows",
    "triga_envs.Simulator": "action_shape tasks action_ranges state_names action_names step_info replay_safe "
    "reset step observe expert",
    "triga_envs.Outcome": "reward end success",
    "triga_envs.End": "OPEN TERMINATED TRUNCATED",
    "triga_envs.Spec": "tasks shapes action_shape choices chunk",
    "triga_envs.Env": "spec reset step demonstrate close",
    "triga_envs.Starts": "task seed",
    "triga_envs.Step": "obs rewards executed end success",
    "triga_envs.Packed": "values lengths",
    "triga_reasoning.grader.grade": "",
    "triga_reasoning.grader.final_answer": "",
    "triga_reasoning.grader.Grader": "__init__ unusable grade close",
    "triga_reasoning.grader.Verdict": "correct answer fault",
}
"""The promised names, each with its promised members. `CLASS:FIELD` is the type of a field, which nobody imports."""


def learned(section: str) -> str:
    return f"A CPU, where it [learns](results.md#{section})"


HAS_RUN = {
    "libero_ppo_smallvla": learned("libero-from-pixels"),
    "metaworld_ppo_flow metaworld_grpo_tokens": learned("a-puck-with-a-flow-or-with-tokens"),
    "maniskill_ppo_smallvla maniskill_ppo_mlp arithmetic_grpo_smollm": learned("the-quickest-recipes"),
    "metaworld_recap_flow": learned("recap"),
    "metaworld_ppo_mlp metaworld_sft_mlp gymnasium_ppo_mlp": learned("metaworld-and-gymnasium"),
    "metaworld_ppo_smallvla metaworld_dagger_cnn": learned("manipulation-from-pixels"),
    "*_sac_mlp metaworld_rlpd_mlp metaworld_dagger_mlp": learned("learning-from-few-episodes"),
    "metaworld_sft_flow metaworld_dsrl_flow gsm8k_distill_smollm": learned("learning-from-few-episodes"),
    "remote_*": "A CPU, where it [learns](results.md#robots-that-call-the-policy) from simulated clients",
    "text_grpo": "A CPU, where SmolLM2-135M [learns a word game](results.md#a-game-of-two-turns)",
    "math_grpo": "A CPU: some steps on GSM8K with SmolLM2-135M",
    "maniskill_ppo_cnn": "A CPU: a few steps",
    "libero_sft_smolvla libero_ppo_smolvla": "A CPU, with a new expert on SmolVLM2-256M",
    "libero_grpo_smolvla": "Only its parts, on a CPU: a tiny random checkpoint on a toy task",
    "libero_sft_*": "Only its parts, on a CPU: a tiny random checkpoint and small files",
    "libero_*po_groot libero_ppo_24gb_*": "A CPU, with a tiny random checkpoint",
    "libero_*po_openvla* libero_*po_pi0* libero_dsrl_pi0 metaworld_ppo_pi0": "A CPU, with a tiny random checkpoint",
    "maniskill_*_openvla* maniskill_ppo_pi0*": "A CPU, with a tiny random checkpoint, on PickCube instead",
    "behavior_ppo_openvla_oft": "Nothing",
    "math_grpo_* gsm8k_grpo_qwen25 deepscaler_grpo_r1distill geometry3k_grpo_qwen25vl": "Nothing",
}
"""What the recipes that match these patterns have run on. It claims nothing that results.md does not record."""

SETTINGS_HEAD = """# Settings

Every key, with the values that it takes and its default. A recipe may set others, and a run's `config.yaml` has those
in force. `policy`, `env`, `algorithm`, `engine`, `trainer` and `placement` are chosen by name, as in `engine=vllm`.
Keys that several choices share are listed once, and each choice then gives its own keys and any other defaults.
`python docs/reference.py` generates this page.
"""
RECIPES_HEAD = """# Recipes

`triga recipes` lists these, and `triga train NAME` runs one. "8 x 80 GB" is eight GPUs with that much memory each.
Such sizes are estimates, and `triga plan NAME` works one out for your own cluster.
[What ran on what](results.md#what-ran-on-what) says for each part of Triga what it has run on, and what it never has.
`python docs/reference.py` generates this page.
"""
RLINF_HEAD = """# RLinf's keys

[`triga from-rlinf`](../start/migrating.md#from-rlinf) converts these. A key with the same name in both is left out.
`python docs/reference.py` generates this page.
"""
API_HEAD = """# Python API

These names, and the members shown, keep working in later releases. Any other name may change.
[Studying a run](../start/studying.md#from-python) and [Extending](../start/extending.md) show them in use.
`Columns` is a dictionary of tensors, or of `Ragged` rows, that all have the same number of rows. `Place` is a path, and
`Overrides` a dictionary of dotted keys. A `step` is a checkpoint's number, `"best"`, or `None` for the newest.
`python docs/reference.py` generates this page.
"""
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a map"}
NOT_KEYS = ("name", "references", "given", "is_stored", "trains")


class Declaration(NamedTuple):
    """Where a class declares a member, and the docstring that it has there."""

    node: ast.stmt
    doc: str


def source_of(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


@cache
def declarations(kind: type) -> dict[str, Declaration]:
    """Return a class's own methods and fields, and the attributes that its constructor sets."""
    body = source_of(kind).body
    found = {}
    for statements in (*(node.body for node in body if getattr(node, "name", "") == "__init__"), body):
        for node, after in itertools.pairwise([*statements, None]):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                found[node.name] = Declaration(node, ast.get_docstring(node) or "")
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                has_doc = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
                doc = inspect.cleandoc(after.value.value) if has_doc else ""
                found[ast.unparse(target).removeprefix("self.")] = Declaration(node, doc)
    return found


def declaring_classes(kind: type, member: str) -> list[type]:
    """Return those of Triga's classes that declare this member, the nearest first."""
    return [base for base in kind.__mro__ if base.__module__.startswith("triga") and member in declarations(base)]


def table(*rows: tuple[str, ...]) -> str:
    """The first row is the header."""
    head, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body]) + "\n"


class Key(NamedTuple):
    """A setting, as one section or choice has it."""

    name: str
    values: str
    default: str
    meaning: str
    owner: type
    """The nearest class that describes it. A subclass that only changes the default shares its row."""


def allowed(hint: Any) -> str:
    """Describe what a field's type and rule allow."""
    if rules := getattr(hint, "__metadata__", ()):
        return rules[0].allowed
    kind = get_args(hint)[0] if isinstance(hint, UnionType) else hint
    return KINDS.get(get_origin(kind) or kind, "text or a list")


def shown(value: Any) -> str:
    if value is None:
        return "unset"
    return "required" if value == "???" else f"`{value if isinstance(value, str) and value else json.dumps(value)}`"


def keys_of(section: object, prefix: str) -> Iterator[Key]:
    kind = type(section)
    for name, value in vars(section).items():
        if name in NOT_KEYS or dataclasses.is_dataclass(value) or (not prefix and name in GROUPS):
            continue
        owners = [base for base in declaring_classes(kind, name) if declarations(base)[name].doc]
        if not owners:
            raise ValueError(f"{kind.__name__}.{name} needs a docstring beneath it.")
        hint = get_type_hints(owners[0], include_extras=True)[name]
        meaning = " ".join(declarations(owners[0])[name].doc.split())
        yield Key(prefix + name, allowed(hint), shown(value), meaning, owners[0])


def key_table(keys: list[Key]) -> str:
    rows = ((f"`{key.name}`", key.values, key.default, key.meaning) for key in keys)
    return table(("Key", "Values", "Default", "Meaning"), *rows)


def section_parts(title: str, prefix: str, general: object | None, text: object) -> Iterator[str]:
    """List a section's keys, and then those that language models add or change. `general` is None if robots lack it."""
    shared = [] if general is None else list(keys_of(general, prefix))
    own = [key for key in keys_of(text, prefix) if key not in shared]
    if shared:
        yield f"## {title}\n\n{key_table(shared)}"
    if own:
        yield f"{'###' if shared else '##'} {title}, for language models\n\n{key_table(own)}"


def group_parts(group: str, choices: Mapping[str, object]) -> Iterator[str]:
    """List each base class's keys once, and then what each choice adds or changes."""
    keys = {name: list(keys_of(choice, f"{group}.")) for name, choice in choices.items()}
    variants: dict[tuple[str, str], list[Key]] = {}
    for key in itertools.chain(*keys.values()):
        variants.setdefault((key.name, key.meaning), []).append(key)
    usual, tables = {}, {}
    for row, found in variants.items():
        usual[row] = statistics.mode(key.default for key in found)
        owners = tuple(key.owner for key in found)
        sharing = tuple(name for name, choice in choices.items() if isinstance(choice, owners))
        tables.setdefault(sharing, []).append(found[0]._replace(default=usual[row]))

    yield f"## {group}\n"
    for sharing in sorted((names for names in tables if len(names) > 1), key=len, reverse=True):
        names = f"every `{group}`" if len(sharing) == len(choices) else ", ".join(f"`{name}`" for name in sharing)
        yield f"### Keys of {names}\n\n{key_table(tables[sharing])}"
    for name in choices:
        yield f"### `{group}={name}`\n"
        differing = [key for key in keys[name] if key.default != usual[key.name, key.meaning]]
        if differing:
            yield "Its defaults differ: " + "; ".join(f"`{key.name}` is {key.default}" for key in differing) + ".\n"
        if (name,) in tables:
            yield key_table(tables[name,])
        elif not differing:
            yield "It has the shared keys and their defaults.\n"


def settings_page() -> str:
    general, text = Config(), TextConfig()
    parts = [SETTINGS_HEAD, *section_parts("General", "", general, text)]
    for name, section in vars(text).items():
        if dataclasses.is_dataclass(section):
            parts += section_parts(name, f"{name}.", getattr(general, name, None), section)
    parts += group_parts("algorithm", PRESETS)
    parts += section_parts("placement", "placement.", PlacementConfig(), PlacementConfig())
    for group in ("trainer", "engine", "policy", "env"):
        kinds = sorted(recipes.registered(group).items())
        parts += group_parts(group, {name: kind() for name, kind in kinds if kind.__module__.startswith("triga")})
    return "\n".join(parts)


def has_run_on(name: str) -> str:
    for patterns, record in HAS_RUN.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns.split()):
            return record
    raise ValueError(f"Say in HAS_RUN what the recipe {name} has run on.")


def recipes_page() -> str:
    rows: dict[str, list[tuple[str, ...]]] = {"For a CPU": [], "For GPUs": []}
    for name, recipe in recipes.shipped().items():
        title = "For a CPU" if "CPU cores" in recipe.needs else "For GPUs"
        rows[title].append((f"`{name}`", recipe.summary, recipe.needs, has_run_on(name)))
    header = ("Recipe", "What it does", "Needs", "Has run on")
    return "\n".join([RECIPES_HEAD, *(f"## {title}\n\n{table(header, *found)}" for title, found in rows.items())])


def quoted(doc: str) -> str:
    closing = '\n"""' if "\n" in doc else '"""'
    return f'"""{doc}{closing}' if doc else ""


def stub(node: Any, doc: str) -> str:
    """Write a function or a field as its source declares it, without a body."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        decorators = "".join(f"@{ast.unparse(decorator)}\n" for decorator in node.decorator_list)
        keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        body = "\n" + textwrap.indent(quoted(doc), "    ") if doc else " ..."
        return f"{decorators}{keyword} {node.name}({ast.unparse(node.args)}){returns}:{body}"
    target = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
    line = target.removeprefix("self.") + (f": {ast.unparse(node.annotation)}" if hasattr(node, "annotation") else "")
    if node.value and not target.startswith("self.") and not isinstance(node.value, ast.Call):
        line += f" = {ast.unparse(node.value)}"
    return f"{line}\n{quoted(doc)}".strip()


def api_entry(path: str, members: str) -> str:
    imported, _, field = path.partition(":")
    module, _, name = imported.rpartition(".")
    value = getattr(importlib.import_module(module), name)
    value = get_type_hints(value)[field] if field else value
    node = source_of(value)
    doc = ast.get_docstring(node) or ""
    if inspect.isclass(value):
        stubs = [stub(*declarations(declaring_classes(value, member)[0])[member]) for member in members.split()]
        bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
        body = "\n\n".join(filter(None, [quoted(doc), *stubs]))
        code = f"class {node.name}{bases}:\n{textwrap.indent(body, '    ')}"
    else:
        code = stub(node, doc)
    return f"## `{path.replace(':', '.')}`\n\n```python\n{code}\n```\n"


def api_page() -> str:
    """ruff lays the stubs out, since the linter holds a page's Python to its format too."""
    page = "\n".join([API_HEAD, *itertools.starmap(api_entry, API.items())])
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename", FOLDER / "api.md"]
    return subprocess.run(ruff, input=page, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def rlinf_page() -> str:
    rows = [(f"`{theirs}`", f"`{ours}`") for theirs, ours in sorted(RLINF.keys.items())]
    return f"{RLINF_HEAD}\n{table(('In RLinf', 'Here'), *rows)}"


PAGES = {"settings.md": settings_page, "recipes.md": recipes_page, "api.md": api_page, "rlinf.md": rlinf_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (FOLDER / file).write_text(page())
