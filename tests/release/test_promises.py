"""What later releases must keep: the public names, and what users have stored.

`PYTHONPATH=tests/support python tests/release/test_promises.py` adds new public names to api.txt.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import itertools
import json
import re
import shutil
from collections import ChainMap
from pathlib import Path

import pytest
from safetensors.torch import load_file

from common import ROOT, metrics, same, train, weights
from jobs import close
from triga import cli
from triga.cli import deploy
from triga.config.overrides import GROUPS
from triga.results.folder import FORMAT

API, STORED = ROOT / "tests/api.txt", ROOT / "tests/stored"
PUBLIC = {
    "triga": None,
    "triga.cli": ["main", "train_script"],
    "triga.algorithms": None,
    "triga.policy": ["Decisions", "Policy"],
    "triga.ragged": ["Ragged"],
    "triga.seeds": ["key", "normal", "uniform"],
    "triga_envs": None,
    "triga_embodied.config": ["OwnConfig"],
    "triga_embodied.gaussian": ["GaussianPolicy"],
    "triga_reasoning.grader": None,
}


def parameters(name, function):
    """A line for each, so that adding an optional one changes no other line."""
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if p.kind == p.KEYWORD_ONLY else place
        yield f"{name}({where}: {p.name}{'' if p.default is p.empty else '?'})"


def names(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.isclass(value):
        yield from (f"{name}.{field}" for field in inspect.get_annotations(value) if not field.startswith("_"))
        unlisted_bases = [base for base in value.__bases__ if base.__module__.startswith("triga_embodied.small")]
        for member, held in ChainMap(*map(vars, [value, *unlisted_bases])).items():
            if not member.startswith("_") or (member == "__init__" and not getattr(value, "_is_protocol", False)):
                yield from names(f"{name}.{member}", held) if not inspect.isclass(held) else ()


def helped(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main([*arguments, "--help"])
    return printed.getvalue()


def surface():
    from hydra.core.config_store import ConfigStore

    from triga.config import recipes

    for module, listed in ((importlib.import_module(name), listed) for name, listed in PUBLIC.items()):
        for name in listed or module.__all__:
            value = getattr(module, name)
            fields_only = dataclasses.is_dataclass(value) and name.endswith("Config")
            yield from [f"{module.__name__}.{name}"] if fields_only else names(f"{module.__name__}.{name}", value)
    for command in re.findall(r"^    (\w[\w-]*)", helped(), re.MULTILINE):
        yield from (f"triga {command} {flag}" for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", helped(command)))
    yield from (f"recipe {name}" for name in recipes.shipped())
    choices = (
        f"{group}={name.removesuffix('.yaml')}" for group in GROUPS for name in ConfigStore.instance().list(group)
    )
    yield from (choice for choice in choices if choice not in ("env=walk", "env=signal"))
    yield from (f"key {key}" for key in re.findall(r"^\| `(\S+)`", (ROOT / "docs/config.md").read_text(), re.MULTILINE))


def test_no_public_name_has_gone_and_none_is_unlisted():
    pinned, present = set(API.read_text().splitlines()), set(surface())
    assert not pinned - present, "programs were written against these"
    assert not present - pinned, "run: PYTHONPATH=tests/support python tests/release/test_promises.py"


@pytest.mark.parametrize(
    ("version", "name"), [*itertools.product(range(1, FORMAT + 1), ["robot", "text"]), (2, "sac"), (2, "flow")]
)
def test_a_run_stored_in_any_format_opens_exports_and_resumes(version, name, tmp_path, monkeypatch, capsys):
    """Each was stopped after step 2. `continued.jsonl` has the steps that followed when it was stored."""
    monkeypatch.chdir(shutil.copytree(STORED / f"format_{version}" / name, tmp_path / name))
    before, saved = metrics(Path("run")), json.loads(Path("run/eval/step_2.json").read_text())
    assert cli.main(["report", "run"]) == cli.main(["export", "run", "--to", "again"]) == 0
    (file,) = Path("export").glob("*.safetensors")
    assert same(load_file(file), load_file(Path("again") / file.name))
    assert deploy._open("export", ["engine=hf"])[0].policy.name == {"text": "causal_lm", "flow": "flow_mlp"}.get(
        name, "mlp"
    )
    capsys.readouterr()
    assert cli.main(["eval", "run"]) == 0 and json.loads(capsys.readouterr().out)["means"] == pytest.approx(
        saved["means"]
    )

    lines = train(Path("run"), "run/config.yaml", "run.steps=4", "run.keep_checkpoints=2")
    continued = [json.loads(line) for line in Path("continued.jsonl").read_text().splitlines()]
    assert lines[:3] == before and not same(weights(Path("run"), 2), weights(Path("run"), 4))
    assert [{key: line[key] for key in old} for line, old in zip(lines[3:], continued, strict=True)] == close(
        continued, 1e-2
    )


if __name__ == "__main__":
    API.write_text("\n".join(sorted({*surface(), *(API.read_text().splitlines() if API.exists() else ())})) + "\n")
