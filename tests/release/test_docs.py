"""The README's commands run, the manual's compose, links lead somewhere, and the generated pages are current."""

import json
import os
import re
import runpy
import shlex
import subprocess

import pytest

from common import MIXTURE, ROOT, metrics
from pages import WITH_VENV, run_page
from triga import cli
from triga.config import recipes

README, DOCS = ROOT / "README.md", ROOT / "docs"
TUTORIALS = sorted(DOCS.glob("tutorials/*.md"))
GUIDES = sorted({*DOCS.rglob("*.md")} - {*TUTORIALS})
"""The pages whose commands need no file that an earlier command has written."""
REFERENCE = runpy.run_path(DOCS / "reference.py")


def commands(*pages):
    blocks = [block for page in pages for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)]
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [command for command in commands(README) if "tests/run.sh" not in command],  # that one runs these tests
    ids=lambda command: " ".join(command[:3]),
)
def test_the_readmes_commands(command, tmp_path):
    trains = bool(re.search(r"train|quickstart", " ".join(command)))
    settings = ["smoke=true", f"run.dir={tmp_path}"] if trains else []
    shell = ["bash", "-c", shlex.join([*command, *settings])]
    result = subprocess.run(shell, cwd=ROOT, env=os.environ | WITH_VENV, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    if trains:
        assert metrics(tmp_path)[-1]["step"] == 2
        robot = recipes.load(str(tmp_path / "config.yaml")).env.name != "problems"
        assert robot == any(video.stat().st_size > 1000 for video in tmp_path.glob("episodes/step_2/*.mp4"))


@pytest.mark.parametrize(
    "command", [c for c in commands(*GUIDES) if c[:2] in (["triga", "train"], ["triga", "plan"])], ids=" ".join
)
def test_the_manuals_commands_compose(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert recipes.load("maniskill_ppo_mlp" if command[2] == "RUN" else command[2], command[3:]).run.steps > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in TUTORIALS if "$LEROBOT" not in page.read_text()], ids=lambda page: page.stem
)
def test_a_tutorial_runs_in_its_smoke_form(page, tmp_path):
    run_page(page, tmp_path, smoke=True)
    assert {metrics(file.parent)[-1]["step"] for file in tmp_path.rglob("metrics.jsonl")} == {2}


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *GUIDES, *TUTORIALS], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], file


def test_every_page_is_in_the_navigation():
    listed = re.findall(r"\S+\.md$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(DOCS / page for page in listed) == sorted(GUIDES + TUTORIALS)


@pytest.mark.parametrize("name", REFERENCE["PAGES"])
def test_a_generated_page_is_current(name):
    page = REFERENCE["PAGES"][name]()
    assert page == (DOCS / "reference" / name).read_text(), "run: python docs/reference.py"
    assert "|  |" not in page


def test_no_setting_is_listed_twice_with_one_meaning():
    rows = re.findall(r"^\| (`\S+`) \|.*\| (.*) \|$", (DOCS / "reference/settings.md").read_text(), re.MULTILINE)
    assert len(rows) == len(set(rows)) > 250


@pytest.mark.slow
@pytest.mark.parametrize("name", recipes.shipped())
def test_every_recipe_is_planned_on_the_hardware_that_it_names(name, tmp_path, capsys):
    recipe, (*_, gpus) = recipes.shipped()[name], [0, *map(int, re.findall(r"(\d+) x", recipes.shipped()[name].needs))]
    settings = [f"cluster.nodes={max(1, gpus // 8)}", f"cluster.gpus_per_node={min(8, gpus)}"]
    settings += ["policy.path=owner/model"] * ("policy.path" in recipe.summary)
    settings += ["env.id=owner/data"] * ("Set env.id." in recipe.summary)
    settings += ["replay.demonstrations=owner/data"] * ("Set replay.demonstrations." in recipe.summary)
    settings += [f"run.init_from={tmp_path}"] * ("Set run.init_from." in recipe.summary)
    settings += ["data.train=generated:min/train"] * (name == "math_grpo")
    settings += [f"env.id={ROOT}/examples/reasoning/word_game.py:WordGame"] * (name == "text_grpo")
    if recipes.load(name, settings).env.name in ("problems", "text"):  # its own config.json would be a download
        (tmp_path / "config.json").write_text(json.dumps(MIXTURE))
        settings += [f"policy.path={tmp_path}", *[f"teacher.path={tmp_path}"] * ("_distill_" in name)]
    if "Set run.init_from." in recipe.summary:
        (tmp_path / "triga.json").write_text(json.dumps({"format": 2, "policy": {"name": "flow_mlp"}, "spec": {}}))
    assert cli.main(["plan", name, *settings]) == 0 and "the fullest node" in capsys.readouterr().out
