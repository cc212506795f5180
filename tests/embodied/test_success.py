"""Success from pictures: the classifier, and its rewards for robots and for RECAP."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from common import ROOT, metrics, train
from remote_robots import Caller, training
from triga import UserError, builders, cli
from triga.config import RunConfig, recipes
from triga_embodied.success import fitting
from triga_embodied.success.classifier import FORMAT, load
from triga_envs import Spec
from triga_envs.adapters.demonstrations.lerobot_writer import GrowingDataSet
from triga_envs.host.trajectory import Trajectory

SHAPES = {"state": (1,), "image": (32, 32, 3)}
ROBOT = ["env.observations={state:[1],image:[32,32,3]}", "env.action_low=[-1]", "env.action_high=[1]"]


def picture(row):
    """A block, which is in its place at the top."""
    frame = np.full(SHAPES["image"], 40, np.uint8)
    frame[row : row + 6, 12:20] = 220
    return frame


def write_log(folder, episodes=16, labelled=True, instructions=("up",)):
    """The block rises in every episode, but reaches the top only in the even ones, at their third picture."""
    log = GrowingDataSet(folder, Spec(["up"], range(1), range(0), 0, SHAPES | {"instruction": ()}, (1,)))
    for number in range(episodes):
        rows = np.array([26, 18, 0, 0] if number % 2 == 0 else [26, 20, 14, 12])
        success = (np.append(rows[1:], rows[-1]) == 0) & labelled
        columns = {"state": rows[:, None] / 32, "image": np.stack([*map(picture, rows)]), "success": success}
        columns |= dict.fromkeys(("action", "executed_action"), np.zeros((4, 1)))
        columns |= {"reward": 1.0 * success, "terminated": np.zeros(4, bool)}
        log.append(Trajectory("", instructions[number % len(instructions)], 10, columns))
    return str(folder)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("success")
    assert cli.main(["fit-success", write_log(folder / "log"), "--to", str(folder / "it"), "--updates", "40"]) == 0
    return folder / "it"


def test_it_is_measured_on_held_out_episodes(classifier):
    card = json.loads((classifier / "classifier.json").read_text())
    assert card["held_out"] == {"episodes": 4, "successes": 2, "reported": 2, "right": 2}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_one_stored_in_any_format_still_tells_success_from_failure(version):
    stored = load(str(ROOT / f"tests/stored/classifier_{version}"), RunConfig())
    frames = torch.tensor(np.stack([picture(row) for row in (0, 14, 26)]))
    assert stored.shows_success({"image": frames}).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("successes", "labels"),
    [("0100", [0, 0, 1]), ("0111", [0, 0, 1, 1]), ("1100", [0, 1, 1, 0]), ("0001", [0, 0, 0, 1])],
)
def test_the_pictures_after_a_single_mark_of_success_are_not_taken_for_failures(successes, labels):
    marks = np.array([*successes]) == "1"
    recording = SimpleNamespace(observed_steps=lambda _: np.arange(4), successes=lambda _: marks)
    assert fitting._labels(recording, 0)[1].tolist() == labels


def test_recap_gets_the_rewards_of_an_unlabelled_log_from_it(classifier, tmp_path):
    (tmp_path / "recap.yaml").write_text("defaults: [base, policy: mlp, env: demonstrations, algorithm: recap]")
    log = write_log(tmp_path / "log", 2, labelled=False)
    settings = [f"env.id={log}", f"env.success_classifier={classifier}", "policy.head=flow", "warmup.episodes=1"]
    builder = builders.env(recipes.load(str(tmp_path / "recap.yaml"), settings))
    episodes = builder.recorded_episodes(log, Spec(["up"], range(1), range(0), 0, {"state": (1,)}, (1,)))
    assert [each.actions.reward.tolist() for each in episodes] == [[0, 1], [0, 0, 0]]


@pytest.mark.slow
def test_a_robot_is_told_of_its_success_and_paid_for_it(classifier, tmp_path):
    """Once in an episode, on top of its own costs, and not if it says itself that it has failed."""
    settings = [*ROBOT, f"env.success_classifier={classifier}", "rollout.groups=3", "run.steps=1"]
    with training(tmp_path, "remote_ppo", *settings) as run:
        robot, verdicts = Caller(run.port), []
        for rows, ending in (([26, 0, 0], {}), ([26, 20, 14], {}), ([26, 20, 0], {"success": False})):
            for row, report in zip(rows, ({}, {"reward": -0.25}, {"done": True, **ending}), strict=True):
                reply = robot.infer({"observation/state": [0], "observation/image": picture(row), **report})
                verdicts.append(reply["success"])
        assert run.process.wait(60) == 0
    (line,) = metrics(tmp_path)
    assert verdicts == [False, True, True] + [False] * 6
    assert line["success"] == 1 / 3 and line["reward"] == pytest.approx(1 / 3 - 0.25)


def test_data_that_cannot_measure_a_classifier_is_refused(tmp_path, capsys):
    logs = {
        "3 successes and 3 failures": {"episodes": 6},
        "several instructions": {"episodes": 8, "instructions": "ab"},
    }
    for message, options in logs.items():
        assert cli.main(["fit-success", write_log(tmp_path / message, **options), "--to", str(tmp_path / "it")]) == 2
        assert message in capsys.readouterr().err and not (tmp_path / "it").exists()


def test_one_that_is_unsure_or_lacks_its_camera_is_no_reward(classifier, tmp_path):
    card = shutil.copytree(classifier, tmp_path / "unsure") / "classifier.json"
    card.write_text(card.read_text().replace('"right": 2', '"right": 1'))
    with pytest.raises(UserError, match="its precision is 50%"):
        train(tmp_path / "run", "remote_ppo", *ROBOT, f"env.success_classifier={card.parent}")
    with pytest.raises(UserError, match="Add that camera"):
        blind = [*ROBOT[1:], "env.observations={state:[1]}"]
        train(tmp_path / "run", "remote_ppo", *blind, f"env.success_classifier={classifier}")
