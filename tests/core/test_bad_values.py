"""Bad values are kept out of the statistics and the weights, counted, and named once."""

import json
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import faulty
from common import metrics, same, train, weights
from forked import FAULTY
from forked import faulty as with_faults
from triga import RunError
from triga.bad_values import outliers, without_far_readings
from triga.cli.evaluate import evaluate as evaluate_command
from triga.config import RunConfig
from triga.results.folder import RunFolder

OWN_LOSS = f"algorithm.loss={FAULTY}:loss"


@pytest.fixture
def strike(monkeypatch):
    def arm(where, plan):
        faulty.calls.clear()
        monkeypatch.setenv("FAULTS", json.dumps(plan))
        monkeypatch.setenv("FAULTS_IN", where)

    return arm


@pytest.mark.parametrize("horizon", ["null", "6"])
@pytest.mark.parametrize(
    ("where", "fault"), [("step", "nan"), ("step", "inf"), ("step", "nan reward"), ("reset", "nan"), ("reset", "spike")]
)
def test_an_episode_with_a_bad_value_is_left_out_counted_and_named_once(
    where, fault, horizon, robot, strike, tmp_path, caplog
):
    strike(where, dict.fromkeys((3, 9) if where == "reset" else (2, 3, 40, 41), fault))
    settings = ["env.faulty=true", "env.chunk=1", "run.steps=4", "run.eval_every=0", f"rollout.horizon={horizon}"]
    lines = train(tmp_path, robot, *settings)
    assert 2 <= sum(line.get("bad_episodes", 0) for line in lines) <= 4
    assert len(re.findall(r"step \d: walk, with seed \d+, had", caplog.text)) == 1
    assert all(line["grad_norm"] > 0 and (line["reward"] is None or -20 < line["reward"] < 0) for line in lines)
    saved = weights(tmp_path, 4)
    assert all(tensor.isfinite().all() for tensor in saved.values())
    assert saved["standardize.variance"].max() < 2 and saved["standardize.mean"].abs().max() < 1


def test_what_the_bad_value_is_makes_no_difference_to_the_weights(robot, strike, tmp_path):
    for fault in ("nan", "inf", "spike"):
        strike("reset", {3: fault})
        train(tmp_path / fault, robot, "env.faulty=true", "run.eval_every=0", "env.num_envs=8")
    assert same(weights(tmp_path / "nan", 2), weights(tmp_path / "inf", 2))
    torch.testing.assert_close(weights(tmp_path / "nan", 2), weights(tmp_path / "spike", 2))


def test_a_reward_function_that_gives_a_nan_costs_one_episode(text, strike, tmp_path, caplog):
    strike("reward", {3: "nan", 11: "inf"})
    lines = train(tmp_path, text, with_faults(text), "run.eval_every=0")
    assert [(line["bad_episodes"], line["episodes"]) for line in lines] == [(1, 7), (1, 7)]
    assert all(line["grad_norm"] > 0 for line in lines) and caplog.text.count("had a reward that is not") == 1


def test_an_evaluation_keeps_its_list_and_marks_the_episode_that_met_a_bad_value(robot, strike, tmp_path):
    strike("reset", {3: "nan"})
    (line,) = train(tmp_path, robot, "env.faulty=true", "run.steps=0")
    episodes = json.loads((tmp_path / "eval/step_0.json").read_text())["episodes"]
    assert [episode["seed"] for episode in episodes] == list(range(8)) and line["eval/bad"] == 1 / 8
    assert [episode["seed"] for episode in episodes if episode["bad"]] == [1] and math.isfinite(line["eval/return"])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_an_update_whose_gradient_is_not_finite_is_skipped(precision, robot, strike, tmp_path, caplog):
    """A loss is called once at the start, and in float16 once for each scale that is tried."""
    settings = [OWN_LOSS, f"trainer.precision={precision}", "run.eval_every=0", "run.max_bad_steps=0"]
    train(tmp_path, robot, *settings, "run.steps=1")
    strike("loss", {"1-": "nan"})
    train(tmp_path, robot, *settings, "run.steps=3")
    strike("loss", {})
    lines = train(tmp_path, robot, *settings, "run.steps=4")
    assert [line.get("skipped_updates") for line in lines] == [None, 1, 1, None]
    assert caplog.text.count("gradient was not finite") == 1 and lines[-1]["grad_norm"] > 0
    for name in ("policy", "optimizer", *["loss_scale"] * (precision == "float16")):
        before, after = (weights(tmp_path, step, name) for step in (1, 3))
        assert all(torch.equal(before[key], after[key]) for key in before if not re.match("standardize|clean", key))


@pytest.mark.slow
@pytest.mark.parametrize(("where", "cause"), [("loss", "Try a lower optim.lr"), ("step", "had an observation")])
def test_a_run_stops_if_bad_values_persist_and_goes_on_once_they_are_mended(where, cause, robot, strike, tmp_path):
    settings = [OWN_LOSS, "env.faulty=true", "run.eval_every=0", "run.keep_checkpoints=1"]
    train(tmp_path, robot, *settings)
    strike(where, {"1-": "nan"})
    with pytest.raises(RunError, match=f"spoiled the last 3 steps.*{cause}.*\nSaved step 5"):
        train(tmp_path, robot, *settings, "run.steps=9")
    assert 2 in RunFolder(tmp_path).saved_steps()
    strike(where, {})
    assert train(tmp_path, robot, *settings, "run.steps=9", "optim.lr=1e-4")[-1]["grad_norm"] > 0


def test_a_short_run_that_never_trains_does_not_end_as_a_success(robot, strike, tmp_path):
    strike("step", {"1-": "nan reward"})
    with pytest.raises(RunError, match="spoiled every step"):
        train(tmp_path, robot, "env.faulty=true")


def test_weights_that_have_diverged_are_not_resumed_from(robot, tmp_path):
    before = train(tmp_path, robot, "run.eval_every=0")
    with pytest.raises(RunError, match=r"diverged.*after step 3.*lower optim.lr.\nSaved step 2"):
        train(tmp_path, robot, "run.eval_every=0", "run.steps=9", "optim.lr=1e6")
    assert metrics(tmp_path) == before and (tmp_path / "superseded/1/checkpoints/step_3").is_dir()
    assert train(tmp_path, robot, "run.eval_every=0", "run.steps=9", "optim.lr=1e-4")[-1]["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("steps", [3, 6])
@pytest.mark.parametrize("compiled", ["false", "true"])
def test_a_language_model_that_diverges_keeps_its_last_sound_checkpoint(steps, compiled, text, untraced, tmp_path):
    """With 3 steps the run ends there, and only its evaluation can notice."""
    settings = ["run.keep_checkpoints=1", f"policy.compile={compiled}"]
    train(tmp_path, text, *settings)
    with pytest.raises(RunError, match=r"diverged.*after step 3.*\nSaved step 2"):
        train(tmp_path, text, *settings, f"run.steps={steps}", "optim.lr=1e30")
    assert RunFolder(tmp_path).saved_steps() == [2]
    assert train(tmp_path, text, *settings, "run.steps=4", "optim.lr=1e-4")[-1]["grad_norm"] > 0


def test_an_evaluation_in_which_every_episode_is_bad_fails(robot, strike, tmp_path):
    strike("step", {"1-": "nan reward"})
    with pytest.raises(RunError, match="every episode met a bad value"):
        evaluate_command(str(robot), ["env.faulty=true", f"run.dir={tmp_path}"])


def test_a_smaller_spike_is_trained_on_but_kept_out_of_the_statistics(robot, strike, tmp_path, caplog):
    strike("reset", {3: "spike", 20: "spike"})
    lines = train(tmp_path, robot, "env.faulty=true", "run.eval_every=0", "run.steps=4", "run.outlier_ratio=null")
    assert sum(line.get("far_episodes", 0) for line in lines) == 2 and not any("bad_episodes" in line for line in lines)
    assert len(re.findall(r"step \d: walk, with seed \d+, had", caplog.text)) == 1
    assert weights(tmp_path, 4)["standardize.variance"].max() < 2


@given(st.sampled_from([1e-3, 1.0, 300.0]), st.sampled_from([1e3, 1e6, -1e30]), st.integers(8, 300), st.data())
def test_a_spike_never_reaches_the_statistics_whatever_the_scale_of_its_feature(scale, factor, rows, data):
    readings = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))
    table = readings * torch.tensor([scale, scale, 1, 1e3]) + torch.tensor([0, 1e3 * scale, 0, 0])
    assert torch.equal(without_far_readings(table)[0], table) and not outliers(table, 1e4).any()
    row, feature = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, 1))
    spiked = table.clone()
    spiked[row, feature] += factor * scale
    cleaned, far = without_far_readings(spiked)
    assert far.nonzero().flatten().tolist() == [row] and (cleaned.std(0) < 2 * table.std(0)).all()
    assert outliers(spiked, 1e4).any() == (abs(factor) * min(scale, 1) >= 1e6)


@pytest.mark.parametrize("share", [0.001, 0.05, 0.5])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_contact_force_is_no_outlier_however_rare_it_is(share, noise):
    generator = torch.Generator().manual_seed(0)
    force = 250 * (torch.rand(2000, 1, generator=generator) < share) + noise * torch.randn(2000, 1, generator=generator)
    assert force.max() > 200 and not outliers(force, RunConfig.outlier_ratio).any()
