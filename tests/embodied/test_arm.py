"""The example client for LeRobot's arms, on the real SO-101 driver and imitated servos."""

import json
import subprocess

import pytest

from common import ROOT, metrics
from pages import run_page
from remote_robots import ARM, training
from triga_envs.adapters.demonstrations.lerobot import LeRobot

pytestmark = pytest.mark.lerobot


def test_the_tutorial_ends_with_a_policy_that_needs_no_help(tmp_path, monkeypatch):
    monkeypatch.setenv("LEROBOT", str(ROOT / ".venv-lerobot/bin/python"))
    printed = run_page(ROOT / "docs/tutorials/arm.md", tmp_path)
    print(printed)
    assert sum(line.endswith("success") for line in printed.splitlines()[-10:]) >= 9


def after_a_fault(run, fault):
    command = [ROOT / ".venv-lerobot/bin/python", ROOT / "tests/support/arm_faults.py", ROOT / "examples/embodied"]
    printed = subprocess.check_output([*command, str(run.port), str(run.process.pid), fault], timeout=120)
    run.process.kill()
    return json.loads(printed)


@pytest.mark.parametrize("ending", ["press q", "stop the run"])
def test_an_orderly_end_holds_the_arm_until_a_key_is_pressed(ending, tmp_path):
    with training(tmp_path, "remote_rlpd", *ARM) as run:
        after = after_a_fault(run, ending)
    assert (after["code"], after["held"], after["powered"]) == (0, True, False)
    stored = LeRobot(tmp_path / "episodes/robots", {}, None, scene_state=False)
    if ending == "press q":
        assert len(stored.lengths) == 3 and not stored.outcomes(2)[1].any()


def test_a_policy_that_aims_far_away_moves_nothing_and_the_arm_is_held(tmp_path):
    with training(tmp_path, "remote_rlpd", ARM[0], f"env.action_low={[60] * 6}", f"env.action_high={[90] * 6}") as run:
        after = after_a_fault(run, "aim far away")
    assert (after["code"], after["held"], after["powered"], after["outcomes"]) == (1, True, False, [])
    assert after["later_moves"] <= 1


def test_bounds_that_do_not_fit_changes_are_refused_before_an_episode(tmp_path):
    with training(tmp_path, "remote_rlpd", *ARM, f"env.action_high={[90] * 6}") as run:
        command = [ROOT / ".venv-lerobot/bin/python", ROOT / "examples/embodied/simulated_arm.py", f"--port={run.port}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "needs bounds within --max_step" in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("fault", "stays_powered"),
    [
        ("stop the client", False),
        ("kill the run", False),
        ("lose a servo", False),
        ("kill the client", True),
        ("unplug the bus", True),
    ],
)
def test_a_fault_stops_the_arm_and_loses_only_the_open_episode(fault, stays_powered, tmp_path):
    """A killed client or a cut cable can tell the servos nothing more, so they hold their place."""
    settings = ["remote_rlpd", *ARM, "rollout.groups=2", "run.steps=2"]
    with training(tmp_path, *settings) as run:
        after = after_a_fault(run, fault)
    assert after["outcomes"] == [True, True] and after["code"] != 0
    assert after["powered"] == stays_powered and after["later_moves"] <= 1
    assert 2.9 < after["largest_step"] < 3.2  # The leader arm is much further off than max_step.
    stored = LeRobot(tmp_path / "episodes/robots", {}, None, scene_state=False)
    assert len(stored.lengths) == 2 and stored.column(1, "intervened").all() and stored.outcomes(1)[0][-1] == 1

    with training(tmp_path, *settings[:-1], "run.steps=1") as run:  # It has no client, and needs none.
        assert run.process.wait(60) == 0
    assert metrics(tmp_path)[-1]["replay/decisions"] == sum(stored.lengths)
