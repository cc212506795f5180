"""The example client for LeRobot's arms, on the real SO-101 driver and imitated servos."""

import json
import subprocess

import pytest

from common import ROOT, metrics, train
from pages import run_page
from recorded import demonstrations, write_lerobot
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


def refusal(run, relative):
    """What the client says. No arm is at its port, so it can refuse only before it turns to the motors."""
    command = [ROOT / ".venv-lerobot/bin/python", ROOT / "examples/embodied/lerobot_arm.py", f"--port={run.port}"]
    command += ["--robot.type=so101_follower", "--robot.port=absent", f"--relative={relative}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("settings", "relative", "message"),
    [
        ([f"env.action_high={[90] * 6}"], "true", "needs bounds within --max_step"),
        ([], "false", "so they are changes. Set --relative=true"),
        (["env.action_low=[-3,-3]", "env.action_high=[3,3]"], "true", "and the arm's joints are"),
        (["env.observations={state:[6],wrist_image:[64,64,3]}", "policy=cnn"], "true", "a camera named wrist_image"),
    ],
)
def test_a_policy_that_does_not_fit_the_arm_is_refused(settings, relative, message, tmp_path):
    with training(tmp_path, "remote_rlpd", *ARM, *settings) as run:
        assert message in refusal(run, relative)


def test_a_policy_that_learned_the_joints_in_another_order_is_refused(tmp_path):
    joints = ["shoulder_lift", "shoulder_pan", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
    episodes = [each | {"action": each["action"][:, :6]} for each in demonstrations()]
    data = write_lerobot(tmp_path / "data", episodes, version=3, video=False)
    info = json.loads((data / "meta/info.json").read_text())
    info["features"]["action"] |= {"shape": [6], "names": [f"{joint}.pos" for joint in joints]}
    (data / "meta/info.json").write_text(json.dumps(info))
    imitated = tmp_path / "imitated"
    train(imitated, "metaworld_sft_mlp", f"env.id={data}", *ARM[1:], "run.steps=1", "run.eval_every=0", "eval.sets={}")
    with training(tmp_path / "run", "remote_ppo", f"run.init_from={imitated}", "policy.log_std=-4.6") as run:
        assert "The policy moves ['shoulder_lift.pos', 'shoulder_pan.pos'" in refusal(run, "true")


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
