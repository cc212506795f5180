"""Running things in LeRobot's own venv, which tests/install_lerobot.py makes."""

import json
import os
import subprocess

from common import ROOT


def run(program, *arguments, **variables):
    """Run one of the venv's programs with no network, and return what it printed."""
    command = [ROOT / ".venv-lerobot/bin" / program, *map(str, arguments)]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": ""} | variables
    ended = subprocess.run(command, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert ended.returncode == 0, ended.stdout[-6000:]
    return ended.stdout


def ask(oracle, folder, jobs):
    """Have a script beside this one call its functions. Each job is a function's name and its arguments."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    run("python", ROOT / f"tests/support/{oracle}.py", folder / "jobs.json")
