"""What later releases must keep: the names and commands that the manual shows, and what users have stored."""

import contextlib
import itertools
import json
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from common import ROOT, metrics, same, train, weights
from jobs import close
from triga import cli
from triga.cli import deploy
from triga.results.folder import FORMAT

STORED = ROOT / "tests/stored"

# What the README, the manual and the examples of the released commit 613bbbc show. Nothing may be taken out.
RELEASED_NAMES = {
    "triga": "train Run load_policy UserError RunError",
    "triga.algorithms": "Algorithm Learner Scoring Optimizer ReplayBuffer Batch MicrobatchLoader Scores",
    "triga.cli": "main train_script",
    "triga.policy": "Policy Decisions",
    "triga.ragged": "Ragged",
    "triga.seeds": "key uniform normal",
    "triga_envs": "Simulator Outcome End Spec Env Starts Step Packed",
    "triga_embodied.gaussian": "GaussianPolicy",
    "triga_embodied.config": "OwnConfig",
    "triga_reasoning.grader": "grade final_answer Grader Verdict",
}
RELEASED_FLAGS = {
    "recipes": "",
    "train": "-m",
    "plan": "",
    "eval": "--step",
    "report": "--to",
    "record": "--to --episodes --expert --successes --step",
    "export": "--to --step --dtype --adapter",
    "serve": "--host --port --api-key --step",
    "doctor": "--python",
    "data": "--to",
    "grade": "",
    "from-verl": "",
}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


def test_every_import_in_the_examples_and_the_manual_is_on_the_api_page():
    listed = set(re.findall(r"^## `(\S+)`", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE))
    examples = [*ROOT.glob("examples/**/*.py"), *ROOT.glob("examples/**/*.ipynb")]
    text = "\n".join(file.read_text() for file in [*examples, *ROOT.glob("docs/**/*.md"), ROOT / "README.md"])
    imports = re.findall(r"from (triga[\w.]*) import (\([^)]*\)|[\w, ]+)", text)
    shown = {f"{module}.{name}" for module, names in imports for name in re.findall(r"\w+", names)}
    assert "triga_embodied.gaussian.GaussianPolicy" in shown
    assert not shown - listed, "add these to API in docs/reference.py"


@pytest.mark.parametrize("module", RELEASED_NAMES)
def test_the_released_names_are_still_there_and_still_promised(module):
    page = (ROOT / "docs/reference/api.md").read_text()
    for name in RELEASED_NAMES[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}"))
        assert f"## `{module}.{name}`" in page


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_the_released_commands_still_take_their_flags(command, capsys):
    with contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    assert {"--help", *RELEASED_FLAGS[command].split()} <= flags_in(capsys.readouterr().out)


def test_the_example_scripts_still_take_their_flags(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--help"])
    with contextlib.suppress(SystemExit):
        cli.train_script("gymnasium_ppo_mlp")
    assert {"--config-name", "-m"} <= flags_in(capsys.readouterr().out)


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
    assert cli.main(["eval", "run"]) == 0
    means = json.loads(capsys.readouterr().out)["means"]
    assert {key: means[key] for key in saved["means"]} == pytest.approx(saved["means"])

    lines = train(Path("run"), "run/config.yaml", "run.steps=4", "run.keep_checkpoints=2")
    continued = [json.loads(line) for line in Path("continued.jsonl").read_text().splitlines()]
    assert lines[:3] == before and not same(weights(Path("run"), 2), weights(Path("run"), 4))
    assert [{key: line[key] for key in old} for line, old in zip(lines[3:], continued, strict=True)] == close(
        continued, 1e-2
    )
