"""The README's commands run, the manual's compose, and links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, metrics
from triga import recipes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(*pages):
    blocks = [block for page in pages for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)]
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


@pytest.mark.parametrize("command", commands(PAGES[0]), ids=lambda command: " ".join(command[:3]))
def test_the_readmes_commands(command, tmp_path):
    trains = bool(re.search(r"train|quickstart", " ".join(command)))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    settings = ["smoke=true", f"run.dir={tmp_path}"] if trains else []
    result = subprocess.run([*command, *settings], cwd=ROOT, env=os.environ | path, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    if trains:
        assert metrics(tmp_path)[-1]["step"] == 2
        robot = recipes.load(str(tmp_path / "config.yaml")).env.name != "problems"
        assert robot == any(video.stat().st_size > 1000 for video in tmp_path.glob("episodes/step_2/*.mp4"))


@pytest.mark.parametrize(
    "command", [c for c in commands(*PAGES[1:]) if c[:2] in (["triga", "train"], ["triga", "plan"])], ids=" ".join
)
def test_the_manuals_commands_compose(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert recipes.load(command[2], command[3:]).run.steps > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
