"""Learning from success alone: time limits, and batches with no reward."""

from dataclasses import replace

import pytest
import torch

from batches import make_batch
from common import same
from ranks import build, collect
from triga.algorithms import objective
from triga.config import recipes
from triga_envs import End

ENDS = [End.TERMINATED, End.TRUNCATED, End.OPEN]


def three_episodes(rewards):
    """Of two actions each, which end as `ENDS` says. The critic values the last two at 5 and 7."""
    batch = make_batch([[[1, 1]]] * 3)
    episodes = replace(batch.episodes, end=torch.tensor(ENDS), bootstrap=torch.tensor([0.0, 5.0, 7.0]))
    return replace(batch, episodes=episodes, actions=replace(batch.actions, reward=torch.tensor(rewards).float()))


@pytest.mark.parametrize(
    ("setting", "rewards", "at_time_limit"),
    [
        ("auto", [0, 1, 0, 0, 0, 0], 0),
        ("auto", [0, 0, 0, 0, 0, 0], 0),
        ("auto", [0, 1, 0.1, 0, 0, 0], 5),  # shaped
        ("auto", [0, -1, 0, 0, 0, 0], 5),  # Ending is a fall, so lasting is the aim.
        ("auto", [1, 1, 1, 1, 1, 1], 5),
        ("bootstrap", [0, 1, 0, 0, 0, 0], 5),
        ("zero", [1, 1, 1, 1, 1, 1], 0),
    ],
)
def test_a_time_out_is_a_failure_where_success_alone_pays(setting, rewards, at_time_limit, robot):
    config = recipes.load(str(robot), [f"algorithm.at_time_limit={setting}"]).algorithm
    assert objective.final_values(config, three_episodes(rewards)).tolist() == [0, at_time_limit, 7]


@pytest.mark.parametrize(("setting", "credited"), [("bootstrap", 3), ("zero", 0)])
def test_the_metric_says_what_time_outs_were_credited(setting, credited, robot):
    config = recipes.load(str(robot), [f"algorithm.at_time_limit={setting}"])
    spec, batch = collect(config)
    valued = replace(batch.episodes, bootstrap=3.0 * (batch.episodes.end == End.TRUNCATED))
    metrics = build(config, spec).train_step(replace(batch, episodes=valued), 1).metrics
    assert metrics["value/at_time_limit"] == credited


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "reinforce_pp"])
def test_a_batch_with_no_reward_leaves_the_policy_as_it_is_and_trains_only_a_critic(algorithm, robot):
    config = recipes.load(str(robot), [f"algorithm={algorithm}", "trainer.max_logprob_gap=99"])
    spec, batch = collect(config)
    trainer = build(config, spec)

    def weights_after(step_batch, step):
        trainer.train_step(step_batch, step)
        return {name: weight.detach().clone() for name, weight in trainer.policy.named_parameters()}

    start = {name: weight.detach().clone() for name, weight in trainer.policy.named_parameters()}
    before = weights_after(batch, 1)  # which gives Adam some momentum
    after = weights_after(replace(batch, actions=replace(batch.actions, reward=0 * batch.actions.reward)), 2)
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert not same(start, before) and changed == ({"value_head"} if algorithm == "ppo" else set())
