"""LIBERO-PRO's perturbed suites, on its real files."""

import json
from functools import partial

import numpy as np
import pytest

from common import triga
from driving import hosted, same
from triga_envs import End
from triga_envs.adapters import libero
from triga_envs.adapters.libero import pro
from triga_envs.errors import MissingAssets, UserError
from triga_envs.host.rules import Rules
from vlas import tiny

SMALL = {"image_size": 64, "wrist_camera": False, "settle_steps": 2}
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (2, 7)).astype("f")


def test_without_its_files_the_error_says_how_to_fetch_them(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(MissingAssets, match="link_assets --fetch libero_pro"):
        libero.make("goal_position/1")


@pytest.mark.long
def test_each_perturbation_changes_what_it_should():
    """The task is to push the plate to the front of the stove."""
    with hosted(partial(libero.make, "goal/5", **SMALL), Rules()) as driver:
        stock = driver.reset({0: (0, 0)})[0]
    with hosted(partial(libero.make, "goal/5+goal_pro/5", **SMALL), Rules()) as driver:
        spec = driver.env.spec
        trials = {
            kind: [driver.reset({0: (task, trial)})[0] for trial in range(12)]
            for task, (kind,) in enumerate(spec.subsets)
        }
    seen = {kind: first for kind, (first, *_) in trials.items()}
    assert spec.horizons == [300] * 5 and same(seen["unperturbed"], stock)
    assert {kind: obs["instruction"] for kind, obs in seen.items()} == {
        **dict.fromkeys(("unperturbed", "object", "position"), "push the plate to the front of the stove"),
        "language": "move the plate to the stove\u2019s front",
        "task": "push the cream cheese to the front of the stove",
    }
    # Each suite has initial states of its own, so only the mean frames of two that show the same scene are alike.
    frames = {kind: np.mean([obs["image"] for obs in each], 0) for kind, each in trials.items()}
    changed = {kind: int((np.abs(frame - frames["unperturbed"]).max(2) > 60).sum()) for kind, frame in frames.items()}
    print("pixels that differ from the unperturbed task's:", changed)
    assert changed["position"] > 3 * max(changed["language"], changed["task"])
    yellow = {
        kind: int((obs["image"][..., 1].astype(int) - obs["image"][..., 2] > 50).sum()) for kind, obs in seen.items()
    }
    print("yellow pixels, which the rim of the new plate has:", yellow)
    assert yellow.pop("object") > max(yellow.values()) + 5


@pytest.mark.long
def test_a_task_of_every_perturbed_suite_runs():
    with hosted(partial(libero.make, "libero_pro/2", **SMALL), Rules(2)) as driver:
        assert len(driver.env.spec.tasks) == len(pro.SUITES) == 16
        for task in range(16):
            first, (reply,) = driver.play((task, 0), ACTIONS, 2)
            assert reply["end"] == End.OPEN and first["image"].std() > 5
    assert driver.env.restarts == 0


@pytest.mark.long
def test_an_evaluation_reports_each_kind_apart(tmp_path):
    settings = [*tiny(None, "smolvla"), "env.id=spatial_pro/0", "env.max_steps=5", "env.num_envs=1", "eval.episodes=8"]
    result = triga("eval", "libero_ppo_smolvla", *settings, "eval.record=0", cwd=tmp_path, check=True)
    counts = {row["name"]: row["count"] for row in json.loads(result.stdout)["subsets"]}
    assert counts == {"language": 2, "object": 2, "position": 2, "task": 2}
    assert all(f"  {kind}\n" in result.stderr for kind in counts)


def test_a_kind_that_is_not_offered_is_refused_with_the_reason():
    with pytest.raises(UserError, match="no initial states for goal_env"):
        libero.make("goal_env")
