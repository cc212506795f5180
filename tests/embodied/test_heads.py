"""The small policies under each of their heads."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

import triga
from common import same, train, weights
from ranks import build, collect
from triga import cli
from triga.config import recipes
from triga_embodied.layers import Standardize
from triga_embodied.small.tokens import TokenHead
from triga_envs import Spec

HEADS = ["gaussian", "flow", "tokens"]
SEEING = ["env=signal", "env.num_envs=8", "policy.width=32"]
POLICIES = {"mlp": [], "cnn": ["policy.channels=[8]"], "smallvla": ["policy.instruction_features=4"]}


def evaluations(lines):
    return [{key: value for key, value in line.items() if key.startswith("eval/")} for line in lines]


@pytest.mark.parametrize("head", ["flow", "tokens"])
def test_ppo_teaches_a_head_to_walk(head, robot, tmp_path):
    settings = [f"policy.head={head}", "policy.width=64", "rollout.groups=16", "env.num_envs=64", "optim.lr=3e-3"]
    lines = train(tmp_path, robot, *settings, "optim.epochs=4", "run.steps=20", "run.eval_every=0", "run.save_every=20")
    rewards = [line["reward"] for line in lines]
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.7


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("policy", ["cnn", "smallvla"])
def test_a_head_imitates_from_pixels_and_its_export_acts_as_its_run_does(policy, head, robot, tmp_path):
    settings = [f"policy={policy}", f"policy.head={head}", *SEEING, *POLICIES[policy], "run.steps=0", "eval.record=0"]
    (line,) = train(tmp_path / "run", robot, *settings, "warmup.episodes=32", "warmup.epochs=120", "warmup.lr=5e-3")
    assert line["eval/success"] > 0.9

    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0
    frame = np.zeros((16, 16, 3), np.uint8)
    asked = {"image": frame, "wrist_image": frame, "state": np.zeros(8), "instruction": "open the top drawer"}
    ours, exported = (triga.load_policy(tmp_path / name).infer(asked)["actions"] for name in ("run", "export"))
    assert np.array_equal(ours, exported)


@pytest.mark.parametrize("start", [[], ["warmup.episodes=8"]], ids=["from scratch", "after a warm-up"])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("policy", POLICIES)
def test_at_learning_rate_zero_the_evaluation_stays_as_it_is(policy, head, start, robot, tmp_path):
    settings = [f"policy={policy}", f"policy.head={head}", *SEEING, *POLICIES[policy], *start, "optim.lr=0"]
    uneven = "eval.episodes=7"  # With as many of each colour, a policy that ignores the frame would earn exactly 0.
    lines = train(tmp_path, robot, *settings, "run.eval_every=1", "eval.record=0", uneven)
    first, *later = evaluations(lines)
    assert first["eval/return"] != 0 and later == [first, first]
    assert all(line["clip_fraction"] == 0 and line["approx_kl"] < 1e-8 for line in lines[1:])


@pytest.mark.parametrize("head", HEADS)
def test_a_run_that_starts_from_another_takes_its_head_and_keeps_its_statistics(head, robot, tmp_path):
    source = train(tmp_path / "first", robot, *SEEING, f"policy.head={head}", "warmup.episodes=8", "run.steps=0")
    lines = train(tmp_path / "second", robot, *SEEING, f"run.init_from={tmp_path / 'first'}")
    assert evaluations(lines)[0] == evaluations(source)[0]

    before, after = weights(tmp_path / "first", 0), weights(tmp_path / "second", 2)
    statistics = [name for name in before if name.startswith(("standardize.", "action_units."))]
    assert before["standardize.count"] > 0 and all(torch.equal(before[name], after[name]) for name in statistics)
    assert not same(before, after)


def test_trained_statistics_widen_only_for_an_input_that_a_new_task_leaves_at_the_clamp():
    layer, rows = Standardize(2), torch.randn(99, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 0])
    layer.update(rows)
    layer.is_trained_on, before = True, layer(rows)
    elsewhere = torch.stack([rows[:, 0] + 2, torch.linspace(0.1, 0.3, 99)], 1)
    assert (layer(elsewhere)[:, 1] == 10).all()
    layer.update(elsewhere)
    assert torch.equal(layer(rows), before) and (layer(elsewhere)[:, 1].diff() > 0).all()


def test_tokens_refuse_demonstrations_beyond_their_bins_unless_the_environment_clips_them():
    spec, chunks = Spec(["pour"], range(1), range(1), 1, action_shape=(1,)), torch.full((2, 1, 1), 60.0)
    with pytest.raises(triga.UserError, match=r"as large as 60\..*env.action_low"):
        TokenHead(torch.nn.Module(), spec).imitation_columns(chunks)
    clipping = TokenHead(torch.nn.Module(), replace(spec, saturation_limits=((-1, 1),)))
    assert torch.equal(clipping.imitation_columns(chunks)["bins"], clipping.imitation_columns(chunks / 60)["bins"])


def test_statistics_follow_the_episodes_only_of_a_policy_that_starts_from_scratch(robot, tmp_path):
    for name, settings, follows in [("scratch", [], True), ("warm", ["warmup.episodes=8"], False)]:
        train(tmp_path / name, robot, *settings)
        first, second = (weights(tmp_path / name, step)["standardize.count"] for step in (1, 2))
        assert bool(second > first) == follows


def test_the_small_vlas_further_features_reach_its_head_and_are_inherited(robot, tmp_path):
    further = ["policy.instruction_features=4", "policy.position_octaves=2"]
    train(tmp_path / "first", robot, "policy=smallvla", *SEEING, *further, "eval.record=0")
    first, second = (weights(tmp_path / "first", step) for step in (1, 2))
    moved = (first["actor.0.weight"] != second["actor.0.weight"]).any(0)
    assert moved[-16:].all() and len(moved) == first["heatmaps.bias"].numel() * 2 + 8 + 12 + 4

    train(tmp_path / "next", robot, "policy=smallvla", *SEEING, f"run.init_from={tmp_path / 'first'}", "run.steps=0")
    assert torch.equal(weights(tmp_path / "next", 0)["actor.0.weight"], second["actor.0.weight"])
    with pytest.raises(triga.UserError, match="needs a position"):
        train(tmp_path / "flat", robot, "policy=smallvla", *further)


@pytest.mark.parametrize(("noisy_step", "steps"), [("null", {0, 1, 2, 3}), (0, {0}), (3, {3})])
def test_the_noise_falls_in_the_step_that_is_asked_for(noisy_step, steps, robot):
    config = recipes.load(str(robot), ["policy.head=flow", f"policy.noisy_step={noisy_step}", "rollout.groups=8"])
    spec, batch = collect(config)
    trainer = build(config, spec)
    assert set(batch.inputs["first"].tolist()) == steps
    torch.testing.assert_close(trainer.score(trainer.loader(batch)).logprob, batch.tokens.logprob)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("metaworld_ppo_flow policy.noisy_step=4", "must be below policy.denoise_steps=4"),
        ("metaworld_ppo_flow algorithm.at_time_limit=zero env.early_end=truncate", "Change one of them"),
        ("metaworld_ppo_flow policy.head=flo", "flow"),
        ("metaworld_sac_mlp policy.head=tokens", "cannot train policy.head=tokens. Set policy.head=gaussian"),
    ],
)
def test_a_mistake_gets_one_message(command, message, capsys):
    assert cli.main(["plan", *command.split()]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("head", ["flow", "tokens"])
def test_a_head_of_real_numbers_refuses_choices(head, tmp_path):
    with pytest.raises(triga.UserError, match="takes choices"):
        train(tmp_path, "gymnasium_ppo_mlp", "env.id=CartPole-v1", f"policy.head={head}", "env.num_envs=1")
