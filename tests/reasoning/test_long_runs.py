"""What keeps a long run stable: masks and weights for whole episodes, and mixtures of data sets."""

import itertools
import json
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batches import make_batch, shapes
from common import same, train, weights, write_rows
from triga import UserError
from triga.algorithms import objective
from triga.config import recipes
from triga.config.algorithm import PRESETS
from triga.rollout.schedule import training_episodes
from triga.runner.evaluation import pass_at
from triga_envs import Spec

GRPO = PRESETS["grpo"]


def by_episode(batch, tokens):
    return [part.tolist() for part in tokens.split(batch.offsets("episode").diff().tolist())]


@given(shapes, st.booleans())
def test_an_episode_is_weighted_and_rejected_by_all_its_tokens(shape, per_token):
    batch = make_batch(shape)
    old, own = batch.tokens.logprob + batch.tokens.value, {"importance_cap": 1.2, "importance_by_episode": True}
    settings = replace(GRPO, **own, keep_ratios=[0.9, 1.05], keep_ratios_per_token=per_token)
    plain, found = (objective.loss_inputs(each, batch, old, None) for each in (GRPO, settings))
    drifts = by_episode(batch, batch.tokens.value)
    factors = torch.tensor([min(1.2, math.exp(sum(each))) for each in drifts for _ in each])
    kept = [0.9 <= math.exp(sum(each) / (len(each) if per_token else 1)) <= 1.05 for each in drifts for _ in each]
    torch.testing.assert_close(found.policy_gradient.advantages, plain.policy_gradient.advantages * factors)
    assert found.policy_weights.tolist() == (plain.policy_weights * torch.tensor(kept)).tolist()


def test_an_episode_that_was_cut_off_has_no_loss_but_counts_in_its_baseline():
    batch = make_batch([[[1]], [[1]], [[2]], [[3]]])
    cut = replace(batch, episodes=replace(batch.episodes, measures={"cut_off": torch.tensor([0, 0, 0, 1]).bool()}))
    settings = replace(GRPO, mask_cut_off=True, aggregation="mean")
    masked = objective.normalize_weights(settings, objective.loss_inputs(settings, cut, None, None), 0)
    assert masked.policy_weights.tolist() == masked.token_weights.tolist() == [0.25] * 4 + [0] * 3
    assert masked.policy_gradient.advantages.equal(
        objective.loss_inputs(GRPO, cut, None, None).policy_gradient.advantages
    )


def test_a_run_under_lag_reports_what_it_rejects(text, tmp_path):
    settings = ["algorithm.keep_ratios=[0.99,1.01]", "run.max_lag=1", "optim.lr=1e-2", "run.eval_at_start=false"]
    first, second = train(tmp_path, text, *settings)
    assert (first["step"], first["rejected"]) == (1, 0)
    assert second["rejected"] > 0.5
    assert [file.name for file in (tmp_path / "eval").iterdir()] == ["step_2.json"]
    assert not same(weights(tmp_path, 1), weights(tmp_path, 2))


@given(st.lists(st.sampled_from([0, 0.1, 1, 2, 3, 50]), min_size=2, max_size=4).filter(any), st.integers(0, 10**6))
def test_a_mixture_keeps_its_shares_and_gives_each_row_in_turn(shares, start):
    parts = [range(7 * index, 7 * index + 7) for index in range(len(shares))]
    spec = Spec([], range(parts[-1].stop), range(0), 0, mixture=list(zip(parts, shares, strict=True)))
    numbers = torch.arange(start, start + 100)
    tasks = training_episodes(spec, 0, 1, numbers)["task"].tolist()
    assert tasks == [
        task for some in numbers.split(33) for task in training_episodes(spec, 0, 1, some)["task"].tolist()
    ]
    for part, share in zip(parts, shares, strict=True):
        counts = [tasks.count(task) for task in part]
        assert abs(sum(counts) - 100 * share / sum(shares)) <= (2 if share else 0)
        assert max(counts) - min(counts) <= 2


@pytest.mark.parametrize("most_loaded", ["null", 1])
def test_a_mixture_may_change_on_resume(most_loaded, text, tmp_path):
    files = [
        str(write_rows(tmp_path / f"{name}.jsonl", [{"question": f"{name} {n}", "answer": n} for n in range(rows)]))
        for name, rows in (("large", 40), ("small", 2), ("new", 3))
    ]
    settings = [text, "rollout.groups=4", "run.eval_every=0", f"data.max_loaded_rows={most_loaded}", "eval.record=0"]
    settings += ["rollout.record=4"]
    train(tmp_path / "run", *settings, f"data.train={files[:2]}", "data.weights=[1,3]", "run.steps=1")
    train(tmp_path / "run", *settings, f"data.train={files}", "data.weights=[0,1,1]", "run.steps=2")
    for step, expected in ((1, {"large": 1, "small": 3}), (2, {"small": 2, "new": 2})):
        transcripts = (tmp_path / f"run/episodes/train/step_{step}").iterdir()
        assert Counter(json.loads(file.read_text())["prompt"].split()[0] for file in transcripts) == expected
    with pytest.raises(UserError, match="must be 3 numbers"):
        recipes.load(str(text), [f"data.train={files}", "data.weights=[1,1]"])


def test_a_mixture_cannot_change_what_it_is_evaluated_on(text, tmp_path):
    for name, split in itertools.product("ab", ("train", "test")):
        (tmp_path / name).mkdir(exist_ok=True)
        write_rows(tmp_path / name / f"{split}.jsonl", [{"question": f"{name} {split}", "answer": 1}])
    first = [text, "data.eval=null", f"data.train=['{tmp_path / 'a'}']", "data.weights=[1]", "run.steps=1"]
    later = [text, f"data.train={[str(tmp_path / name) for name in 'ab']}", "data.weights=[1,1]", "run.steps=2"]
    train(tmp_path / "run", *first)
    with pytest.raises(UserError, match=r"other held-out problems.*Set data\.eval"):
        train(tmp_path / "run", *later)
    train(tmp_path / "run", *later, f"data.eval={tmp_path / 'a'}")
    assert json.loads((tmp_path / "run/eval/step_2.json").read_text())["count"] == 1


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_all_k_attempts_that_hold_a_success(attempts, k):
    chosen = [any(some) for some in itertools.combinations(attempts, k)]
    assert pass_at(k, [attempts]) == (pytest.approx(sum(chosen) / len(chosen)) if chosen else None)
