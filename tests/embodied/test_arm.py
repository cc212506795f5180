"""The example client for LeRobot's arms, on the real SO-101 driver and imitated servos."""

import json
import subprocess

import pytest

from common import ROOT, metrics
from remote_robots import ARM, training
from triga_envs.adapters.demonstrations.lerobot import LeRobot

pytestmark = pytest.mark.lerobot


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
        command = [ROOT / ".venv-lerobot/bin/python", ROOT / "tests/support/arm_faults.py", ROOT / "examples/embodied"]
        printed = subprocess.check_output([*command, str(run.port), str(run.process.pid), fault], timeout=120)
        run.process.kill()
    after = json.loads(printed)
    assert after["outcomes"] == [True, True] and after["code"] != 0
    assert after["powered"] == stays_powered and after["later_moves"] <= 1
    assert 2.9 < after["largest_step"] < 3.2  # The leader arm is much further off than max_step.
    stored = LeRobot(tmp_path / "episodes/robots", {}, None, scene_state=False)
    assert len(stored.lengths) == 2 and stored.column(1, "intervened")[-1] and stored.outcomes(1)[0][-1] == 1

    with training(tmp_path, *settings[:-1], "run.steps=1") as run:  # It has no client, and needs none.
        assert run.process.wait(60) == 0
    assert metrics(tmp_path)[-1]["replay/decisions"] == sum(stored.lengths)
