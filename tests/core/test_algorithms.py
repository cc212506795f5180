"""The pure functions, against cases worked by hand."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from batches import make_batch
from triga.algorithms import advantages, losses, objective
from triga.config import OptimConfig
from triga.config.algorithm import PRESETS
from triga.training.optimizer import lr_scale


def test_gae_bootstraps_a_truncation_and_not_a_termination():
    rewards, values = tensor([1.0, 2.0, 1.0, 2.0]), tensor([0.5, 1.0, 0.5, 1.0])
    result = advantages.gae(rewards, values, tensor([0.0, 4.0]), tensor([0, 2, 4]), gamma=0.5, lam=0.5)
    # The errors are 1 + 0.5 - 0.5 and 2 + 0 - 1, then 1 and 2 + 0.5 * 4 - 1.
    assert result.tolist() == [1 + 0.25 * 1, 1, 1 + 0.25 * 3, 3]


@given(st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=20), min_size=1, max_size=4), st.floats(0, 1))
def test_discounted_sums_match_their_definition(episodes, discount):
    expected = [sum(discount**k * r for k, r in enumerate(e[t:])) for e in episodes for t in range(len(e))]
    offsets = tensor([0, *map(len, episodes)]).cumsum(0)
    terms = tensor([reward for episode in episodes for reward in episode], dtype=torch.float64)
    assert advantages.discounted_sums(terms, discount, offsets).tolist() == pytest.approx(expected, abs=1e-9)


def test_a_group_outside_the_bounds_of_its_mean_return_gets_no_advantages():
    batch = make_batch([[[1]]] * 6)
    batch = replace(batch, actions=replace(batch.actions, reward=tensor([0, 0.2, 0, 1, 0.8, 1])))
    settings = replace(PRESETS["grpo"], min_group_return=0.2, max_group_return=0.8)
    gained = objective.loss_inputs(settings, batch, None, None).policy_gradient.advantages
    assert gained.sign().tolist() == [0, 0, -1, 1, 0, 0]


def test_the_critic_weighs_episodes_as_the_policy_does():
    batch, settings = make_batch([[[1], [1], [1]], [[1]]]), replace(PRESETS["ppo"], aggregation="episode_mean")
    inputs = objective.normalize_weights(settings, objective.loss_inputs(settings, batch, None, None), 0)
    assert inputs.critic.weights.tolist() == inputs.policy_weights.tolist() == pytest.approx([1 / 6] * 3 + [1 / 2])


def test_group_estimators():
    returns, group = tensor([1.0, 0.1, 0.0, 0.1, 2.0, 0.1]), tensor([5, 9, 5, 9, 5, 9])
    assert advantages.group_advantages(2 * returns, group, scale=False).tolist() == [0, 0, -2, 0, 2, 0]
    scaled = advantages.group_advantages(2 * returns, group, scale=True)
    assert scaled[::2].tolist() == pytest.approx([0, -1, 1], abs=1e-5) and scaled[1::2].tolist() == [0, 0, 0]
    assert advantages.leave_one_out(returns, group).tolist() == [0, 0, -1.5, 0, 1.5, 0]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "clipped"),
    [
        (1.25, 1, -1.25, False),
        (1.5, 1, -1.3, True),
        (0.5, 1, -0.5, False),
        (0.5, -1, 0.8, True),
        (2.0, -1, 2.0, False),
        (5.0, -1, 3.0, True),
        (5.0, 0, 0.0, False),
    ],
)
def test_asymmetric_and_dual_clip(ratio, advantage, loss, clipped):
    ratio = tensor(ratio, requires_grad=True)
    result, was_clipped = losses.clipped_surrogate(ratio, tensor(float(advantage)), low=0.2, high=0.3, dual=3.0)
    result.backward()
    assert (result.item(), bool(was_clipped)) == (pytest.approx(loss), clipped)
    assert ratio.grad == (0 if clipped else -advantage)


def test_value_loss_is_huber_and_pessimistic():
    values, old, returns = tensor([1.0, 1.0, 0.0]), tensor([0.0, 0.0, 0.0]), tensor([1.0, -1.0, 0.5])
    assert losses.value_loss(values, old, returns, None, delta=1).tolist() == [0, 1.5, 0.125]
    assert losses.value_loss(values, old, returns, 0.2, delta=1).tolist() == pytest.approx([0.32, 1.5, 0.125])


def test_kl_estimators():
    p, q = tensor([0.5, 0.5]), tensor([0.9, 0.1])
    exact = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5)
    means = {name: float(p @ losses.kl(p.log(), q.log(), name)) for name in ("k1", "k2", "k3")}
    assert means == pytest.approx({"k1": exact, "k2": (math.log(1.8) ** 2 + math.log(5) ** 2) / 4, "k3": exact})


def test_a_huge_log_ratio_gives_a_finite_gradient():
    log_ratio = tensor(500.0, requires_grad=True)
    losses.clipped_surrogate(losses.ratio(log_ratio), tensor(1.0), 0.2, 0.2, None)[0].backward()
    assert log_ratio.grad == 0


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.7, 0.4, 0.1, 0.1]),
        ("cosine", [0.5, 1, 1, 0.775, 0.325, 0.1, 0.1]),
    ],
)
def test_learning_rate_schedule(decay, expected):
    config = OptimConfig(warmup_steps=2, decay=decay, decay_steps=5)
    assert [lr_scale(config, step, run_steps=99) for step in range(1, 8)] == pytest.approx(expected)


def test_a_warm_up_can_be_a_share_of_the_run():
    assert [lr_scale(OptimConfig(warmup_fraction=0.25), step, run_steps=17) for step in (1, 4, 5)] == [0.25, 1, 1]


@pytest.mark.parametrize("nats", [3.0, 15.0])
def test_a_token_far_from_the_reference_does_not_take_over_the_kl_gradient(nats):
    logprobs = torch.tensor([-0.1, -nats], requires_grad=True)
    estimates = losses.kl(logprobs, torch.zeros(2), "k3")
    estimates.sum().backward()
    assert estimates[1] == 10
    assert logprobs.grad.tolist() == pytest.approx([1 - torch.e**0.1, 0], abs=1e-6)
