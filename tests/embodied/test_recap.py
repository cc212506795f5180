"""RECAP: its advantages, its marks, and what a policy makes of them."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import triga
from common import ROOT, same, train, weights
from triga import UserError, cli
from triga.algorithms import marks
from triga.algorithms.advantages import discounted_sums
from triga.capabilities import IS_BAD
from triga.config.algorithm import RecapConfig
from triga_embodied.encoder import encoder_of
from triga_envs import Spec
from triga_envs.adapters.demonstrations.lerobot_writer import GrowingDataSet
from triga_envs.host.trajectory import Trajectory
from vlas import build, observations, tiny

GAMMA, FLOW = 0.9, ROOT / "tests/support/flow.yaml"
FROM_A_LOG = """
defaults: [base, policy: mlp, env: demonstrations, algorithm: sft, _self_]
env: {pixels: false, num_envs: 64, processes: 1}
policy: {head: flow, width: 32}
rollout: {groups: 256}
optim: {lr: 5e-3, minibatch_decisions: 128}
run: {steps: 2, eval_every: 0}
"""
RECAP = ["algorithm=recap", "algorithm.updates=150", "algorithm.value_updates=20", "rollout.groups=1"]


def outcomes_of(episodes, task=0, intervened=False):
    """Each decision has one action, and each episode is a list of their rewards."""
    offsets = torch.tensor([0, *map(len, episodes)]).cumsum(0)
    returns = discounted_sums(torch.tensor([reward for each in episodes for reward in each]), GAMMA, offsets)
    left = torch.cat([torch.arange(len(each), 0, -1) for each in episodes])
    notes = (torch.tensor(each).expand(len(left)) for each in (task, intervened))
    return marks.Outcomes(returns, left, left == 1, *notes)


@given(st.lists(st.lists(st.floats(-1, 1), min_size=1, max_size=6), min_size=1, max_size=4), st.integers(1, 7))
def test_an_advantage_is_the_next_rewards_and_the_change_in_value(episodes, lookahead):
    values = torch.linspace(-1, 2, sum(map(len, episodes))).sin()
    expected = []
    for rewards, own in zip(episodes, values.split([*map(len, episodes)]), strict=True):
        for now in range(len(rewards)):
            earned = sum(GAMMA**ahead * reward for ahead, reward in enumerate(rewards[now : now + lookahead]))
            later = own[now + lookahead] if now + lookahead < len(rewards) else 0
            expected.append(float(earned + GAMMA**lookahead * later - own[now]))
    found = marks.advantages(outcomes_of(episodes), values, GAMMA, lookahead)
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


def test_each_task_has_its_own_share_of_good_decisions_and_a_correction_is_always_good():
    rewards = [[1.0], [2.0], [3.0], [10.0], [20.0], [30.0]]
    outcomes = outcomes_of(rewards, [0, 0, 0, 7, 7, 7], [False, False, False, True, False, False])
    found = marks.mark(outcomes, torch.zeros(6), RecapConfig("recap", good_share=0.3))
    assert found.is_good.tolist() == [False, False, True, True, False, True]


def test_under_a_dense_reward_the_time_that_is_left_gives_no_advantage():
    outcomes = outcomes_of([[1.0] * 20] * 4)
    options = {"gamma": GAMMA, "updates": 300, "seed": 0, "device": torch.device("cpu")}
    build = partial(encoder_of, {"state": (1,)}, None)
    values = marks.held_out_values(lambda rows: {"state": torch.zeros(len(rows), 1)}, outcomes, build, **options)
    assert marks.advantages(outcomes, values, GAMMA, 5).abs().max() < 0.5  # A constant value would give over 5.


def write_log(folder, pay=1.0):
    """One step each, to the left or the right. The side that the state names is the one that pays."""
    spec = Spec(["sides"], range(1), range(0), 0, shapes={"state": (1,)}, action_shape=(1,))
    log = GrowingDataSet(folder, spec)
    for state, action in np.random.default_rng(0).choice([-1.0, 1.0], (60, 2, 1, 1)):
        success = (state == action)[0]
        columns = {"state": state, "action": action, "executed_action": action, "reward": pay * success}
        log.append(Trajectory("", "sides", 10, columns | {"success": success, "terminated": np.ones(1, bool)}))


@pytest.fixture(scope="module")
def imitated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recap")
    write_log(folder / "log")
    (folder / "recipe.yaml").write_text(FROM_A_LOG)
    train(folder / "weak", folder / "recipe.yaml", f"env.id={folder / 'log'}", "optim.epochs=30")
    return folder


def share_right(path):
    policy = triga.load_policy(path)
    states = np.tile([-1.0, 1.0], 50)
    return np.mean([policy.infer({"state": [state]})["actions"][0, 0] * state > 0 for state in states])


def test_its_export_acts_as_the_logs_good_decisions_did_and_a_resume_changes_nothing(imitated, tmp_path):
    settings = [imitated / "recipe.yaml", *RECAP, f"env.id={imitated / 'log'}", f"run.init_from={imitated / 'weak'}"]
    train(tmp_path / "run", *settings)
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0
    assert share_right(imitated / "weak") < 0.7 and share_right(tmp_path / "export") > 0.95

    train(tmp_path / "resumed", *settings, "run.steps=1")
    train(tmp_path / "resumed", *settings, "run.steps=2")
    assert same(weights(tmp_path / "run", 2), weights(tmp_path / "resumed", 2))


def test_a_log_with_nothing_to_prefer_and_an_untrained_policy_are_refused(imitated, tmp_path):
    write_log(tmp_path / "log", pay=0.0)
    settings = [imitated / "recipe.yaml", *RECAP, f"env.id={tmp_path / 'log'}"]
    with pytest.raises(UserError, match=r"Set run\.init_from"):
        train(tmp_path / "untrained", *settings)
    with pytest.raises(UserError, match="none is better than another"):
        train(tmp_path / "run", *settings, f"run.init_from={imitated / 'weak'}")


@pytest.mark.parametrize("family", ["pi0", "pi05", "smolvla", "groot"])
def test_a_flow_vla_reads_a_bad_mark_in_its_prompt_and_a_good_one_changes_nothing(family, random_vlas):
    policy = build(FLOW, f"policy={family}", *tiny(random_vlas, family))
    obs, chunks = observations(["pick up the bowl"] * 2), torch.zeros(2, 5, 7)
    plain, marked = (policy.encode(obs | mark, chunks).inputs for mark in ({}, {IS_BAD: torch.tensor([False, True])}))
    (good, bad), (unmarked, _) = marked["prompt"].tuples(), plain["prompt"].tuples()
    assert good == unmarked != bad


def test_a_flow_vla_takes_steps_on_its_own_episodes(random_vlas, tmp_path):
    settings = ["policy=pi05", *tiny(random_vlas, "pi05"), "algorithm=recap"]
    settings += ["algorithm.updates=1", "algorithm.value_updates=1"]
    lines = train(tmp_path, FLOW, *settings, "optim.minibatch_decisions=4", "run.steps=2", "run.save_every=1")
    assert [line["replay/decisions"] for line in lines] == [6, 12] and all(line["grad_norm"] > 0 for line in lines)
    assert not same(weights(tmp_path, 1), weights(tmp_path, 2))
