"""Learning from success alone: time limits, batches with no reward, and imitating the best episodes."""

from dataclasses import replace

import pytest
import torch

from batches import make_batch
from common import same, train, weights
from ranks import build, collect
from triga.algorithms import objective, self_imitation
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


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "reinforce"])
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


def test_the_best_episodes_are_each_tasks_successes_by_return_and_then_by_length():
    episodes = replace(
        make_batch([[[1]]] * 8).episodes,
        task=torch.tensor([0, 0, 0, 0, 1, 1, 1, 1]),
        success=torch.tensor([1, 1, 1, 0, 0, 0, 0, 1]).bool(),
        total_reward=torch.tensor([1, 2, 1, 9, 0, 0, 0, 1.0]),
        length=torch.tensor([5, 9, 4, 1, 1, 1, 1, 99]),
    )
    assert self_imitation.best_episodes(episodes, 0.5).tolist() == [1, 2, 7]
    assert self_imitation.best_episodes(replace(episodes, success=torch.zeros(8).bool()), 0.5).tolist() == []


@pytest.mark.parametrize("head", ["gaussian", "flow", "tokens"])
def test_imitating_its_own_successes_teaches_a_policy_that_the_gradient_alone_does_not(head, robot, tmp_path):
    settings = ["env=signal", "policy=cnn", f"policy.head={head}", "policy.width=32", "env.num_envs=64"]
    settings += ["rollout.groups=32", "optim.lr=1e-6", "run.steps=5", "run.eval_every=0"]
    imitating = ["algorithm.self_imitation=0.2", "algorithm.self_imitation_lr_factor=5000"]
    plain, lines = train(tmp_path / "plain", robot, *settings), train(tmp_path / "own", robot, *settings, *imitating)
    assert 0 < lines[0]["self_imitation/episodes"] <= 26
    assert lines[-1]["reward"] > plain[-1]["reward"] + 0.3


def test_a_run_that_imitates_itself_resumes_exactly(robot, tmp_path):
    settings = ["policy.head=flow", "algorithm.self_imitation=0.5", "rollout.groups=8"]
    whole = train(tmp_path / "whole", robot, *settings, "run.steps=3")
    train(tmp_path / "parts", robot, *settings, "run.steps=1")
    train(tmp_path / "parts", robot, *settings, "run.steps=3")
    assert all(line["self_imitation/loss"] > 0 for line in whole[1:])
    assert same(weights(tmp_path / "whole", 3), weights(tmp_path / "parts", 3))
