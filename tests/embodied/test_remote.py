"""`env=remote`: robots call a run's policy, and the run learns from their calls."""

import os
import signal
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from websockets import ConnectionClosed, InvalidStatus

import remote_robots
from batches import make_batch
from common import metrics, same, train, weights
from remote_robots import POINT, Caller, episode, training
from triga import UserError, cli
from triga.algorithms import objective
from triga.algorithms.transitions import TransitionBuffer
from triga.algorithms.update_schedule import update_count
from triga.cluster.placement import Cluster, place
from triga.config import recipes
from triga.config.algorithm import PRESETS
from triga_embodied.openpi import MOST_BYTES
from triga_envs.adapters.demonstrations.lerobot import LeRobot

AT_REST = {"observation/state": np.array([40.0, 0.0])}
BEGIN = AT_REST | {"episode_start": True}


def stored(folder):
    return LeRobot(folder / "episodes/robots", {}, None, scene_state=False)


def test_a_bad_request_or_a_lost_client_costs_only_its_own_episode(tmp_path):
    faults = {
        "finite numbers": {"observation/state": np.array([np.nan, 0])},
        "reward must be": AT_REST | {"reward": "much"},
        "needs `executed`": AT_REST | {"intervened": True},
        "executed has 3 actions": AT_REST | {"executed": np.zeros((3, 2))},
        "done must be True or False": AT_REST | {"done": "no"},
        "both start an episode and end one": BEGIN | {"done": True},
    }
    with training(tmp_path, "remote_ppo", *POINT, "rollout.groups=3", "run.steps=1", "env.max_steps=20") as run:
        steady, rng = Caller(run.port), np.random.default_rng(0)
        assert steady.metadata["action_high"] == [5, 5] and abs(steady.infer(BEGIN)["actions"]).max() <= 5
        for message, request in faults.items():
            (faulty := Caller(run.port)).infer(BEGIN)
            with pytest.raises(RuntimeError, match=message):
                faulty.infer(request)
        with pytest.raises(RuntimeError, match="no episode is open"):
            Caller(run.port).infer(AT_REST | {"reward": 1.0})
        with pytest.raises(ConnectionClosed):
            Caller(run.port).infer(BEGIN | {"ignored": bytes(MOST_BYTES)})
        (vanishing := Caller(run.port)).infer(BEGIN)
        vanishing.connection.close_socket()
        endless = Caller(run.port)
        with pytest.raises(RuntimeError, match=r"env\.max_steps=20"):
            for _ in range(21):
                endless.infer(AT_REST)

        assert steady.infer(AT_REST | {"reward": 1.0, "done": True, "success": True})["actions"].shape == (0, 2)
        _, commands = episode(steady, rng, helps=lambda step: step % 2)
        assert run.process.wait(60) == 0
    (line,), data = metrics(tmp_path), stored(tmp_path)
    assert line["episodes"] == 3 and line["grad_norm"] > 0 and 0 < line["intervened"] < 0.2
    assert data.lengths == [20, 1, len(commands)] and data.outcomes(1)[0].tolist() == [1]
    assert data.recorded_numbers(2)[0] == pytest.approx(commands, abs=1e-5)
    assert data.column(2, "intervened").tolist() == [step % 2 == 1 for step in range(len(commands))]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["rlpd", "dagger"])
def test_a_killed_run_reads_its_episodes_back_and_asks_no_robot_for_them(algorithm, tmp_path):
    """The person always helps, so each stored action is known from its state."""
    (tmp_path / "dagger.yaml").write_text("defaults: [base, policy: mlp, env: remote, algorithm: dagger]")
    recipe = ["remote_rlpd" if algorithm == "rlpd" else tmp_path / "dagger.yaml", *POINT]
    settings, rng = [*recipe, "rollout.groups=5", "run.steps=1", "replay.start_decisions=0"], np.random.default_rng(0)
    with training(tmp_path / "run", *settings) as run:
        robot = Caller(run.port)
        lengths = [len(episode(robot, rng, helps=lambda step: True)[1]) for _ in range(4)]
        robot.infer(BEGIN)
        os.kill(run.process.pid, signal.SIGKILL)
    with training(tmp_path / "run", *settings) as run:
        with pytest.raises(RuntimeError, match="Begin a new one"):
            Caller(run.port).infer(AT_REST | {"episode_start": False})
        lengths.append(len(episode(Caller(run.port), rng, helps=lambda step: True)[1]))
        assert run.process.wait(60) == 0
    (line,) = metrics(tmp_path / "run")
    assert stored(tmp_path / "run").lengths == lengths and line["replay/decisions"] == sum(lengths)
    assert (line["episodes"], line["success"], line["unaided_success"]) == (5, 1, 0) and line["updates"] > 0


@pytest.mark.slow
def test_it_takes_its_policy_and_its_chunk_from_init_from_and_a_key_from_the_environment(tmp_path):
    source = ["env.id=Pendulum-v1", "env.chunk=2", "policy.head=flow", "smoke=true", "run.eval_every=0"]
    train(tmp_path / "source", "gymnasium_ppo_mlp", *source)
    settings = ["remote_ppo", f"run.init_from={tmp_path / 'source'}", "rollout.groups=1", "run.steps=1"]
    with training(tmp_path / "run", *settings, env=os.environ | {"TRIGA_API_KEY": "a secret"}) as run:
        with pytest.raises(InvalidStatus):
            Caller(run.port)
        robot, obs = Caller(run.port, "a secret"), {"observation/state": np.zeros(3)}
        assert robot.infer(obs)["actions"].shape == (2, 1) and robot.metadata["action_high"] == [2]
        robot.infer(obs | {"executed": np.array([[0.5]]), "reward": 1.0})
        robot.infer(obs | {"done": True})
        assert run.process.wait(60) == 0
    assert not same(weights(tmp_path / "source", 2), weights(tmp_path / "run", 1))
    assert stored(tmp_path / "run").observed_steps(0).tolist() == [0, 1] and stored(tmp_path / "run").lengths == [3]
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0


@pytest.mark.learn
@pytest.mark.parametrize(("recipe", "steps"), [("remote_ppo", 40), ("remote_rlpd", 60)])
def test_openpis_client_learns_a_task_of_its_own(recipe, steps, openpi_python, tmp_path):
    with training(tmp_path, recipe, *POINT, f"run.steps={steps}") as run:
        command = [openpi_python, remote_robots.__file__, str(run.port)]
        successes = np.array(subprocess.check_output(command, env={"no_proxy": "*"}).split(), int)
        assert run.process.wait(60) == 0
    before, after = successes[:20].mean(), successes[-50:].mean()
    print(f"{recipe}: {before:.0%} of the first 20 episodes, and {after:.0%} of the last 50 of {len(successes)}")
    assert before < 0.5 and after > 0.9


def test_episodes_that_outrun_the_trainer_earn_no_more_updates():
    config, buffer = recipes.load("remote_rlpd", [*POINT, "rollout.groups=2"]), SimpleNamespace(stop=1000)
    counts = [update_count(config, buffer, SimpleNamespace(episodes=range(n)), 10 * n) for n in (2, 3, 50)]
    assert counts == [20 * config.algorithm.updates_per_decision] * 3


@pytest.mark.slow
def test_recap_learns_from_robots_that_are_helped_now_and_then(tmp_path):
    train(tmp_path / "source", "gymnasium_ppo_mlp", "env.id=Pendulum-v1", "policy.head=flow", "smoke=true")
    (tmp_path / "recap.yaml").write_text("defaults: [base, policy: mlp, env: remote, algorithm: recap]")
    settings = [f"run.init_from={tmp_path / 'source'}", "rollout.groups=2", "run.steps=1", "algorithm.updates=2"]
    with training(tmp_path / "run", tmp_path / "recap.yaml", *settings, "algorithm.value_updates=2") as run:
        robot, obs = Caller(run.port), {"observation/state": np.zeros(3)}
        for reward in (0.0, 1.0):
            robot.infer(obs)
            robot.infer(obs | {"executed": np.array([[9.0]]), "intervened": True})
            robot.infer(obs | {"reward": reward, "done": True})
        assert run.process.wait(60) == 0
    (line,) = metrics(tmp_path / "run")
    assert line["replay/decisions"] == 4 and line["grad_norm"] > 0
    assert stored(tmp_path / "run").interventions(0).tolist() == [True, False]
    assert stored(tmp_path / "run").recorded_numbers(0)[0][0] == 9 and "outside the policy's bounds" in "".join(
        run.said
    )


@pytest.mark.long
def test_on_ray_it_says_where_it_listens_and_learns(tmp_path):
    with training(tmp_path, "remote_ppo", *POINT, "rollout.groups=2", "run.steps=1", "placement.trainer=cpu:1") as run:
        robot, rng = Caller(run.port), np.random.default_rng(0)
        for _ in range(2):
            episode(robot, rng, pay_per_mm=0.02)
        assert run.process.wait(60) == 0
    assert metrics(tmp_path)[-1]["grad_norm"] > 0


@pytest.mark.slow
def test_a_trained_gaussian_policy_gets_no_noise_or_tanh_unasked(tmp_path):
    """Pendulum's bounds are -2 and 2."""
    for name, squash in (("plain", []), ("squashed", ["policy.squash=true"])):
        train(tmp_path / name, "gymnasium_ppo_mlp", "env.id=Pendulum-v1", "smoke=true", "run.eval_every=0", *squash)
    with pytest.raises(UserError, match=r"noise of 1\.21 to the robot's commands.*-4\.6 gives 0\.02"):
        train(tmp_path / "ppo", "remote_ppo", f"run.init_from={tmp_path / 'plain'}")
    with pytest.raises(UserError, match=r"would drift there\. Fine-tune them with policy\.squash=true"):
        train(tmp_path / "rlpd", "remote_rlpd", f"run.init_from={tmp_path / 'plain'}", "policy.log_std=-4.6")
    with training(
        tmp_path / "run", "remote_rlpd", f"run.init_from={tmp_path / 'squashed'}", "policy.log_std=-4.6"
    ) as run:
        robot, obs = Caller(run.port), {"observation/state": np.zeros(3)}
        assert 0.01 < np.std([robot.infer(obs)["actions"] for _ in range(50)]) < 0.04
        robot.infer(obs | {"success": True, "done": True})
    assert "succeeded with no reward" in "".join(run.said)


def test_a_policy_with_no_bounds_is_refused(robot, tmp_path):
    train(tmp_path / "source", robot, "run.steps=1", "run.eval_every=0")
    with pytest.raises(UserError, match=r"has no bounds.*Fine-tune it with env\.action_low"):
        train(tmp_path / "run", "remote_ppo", f"run.init_from={tmp_path / 'source'}")


def with_excluded(batch, excluded):
    return replace(batch, decisions=replace(batch.decisions, excluded=torch.tensor(excluded)))


def test_a_policy_gradient_leaves_a_correction_out():
    batch = with_excluded(make_batch([[[2], [1], [1]]]), [False, True, False])
    inputs = objective.normalize_weights(PRESETS["ppo"], objective.loss_inputs(PRESETS["ppo"], batch, None, None), 0)
    assert inputs.policy_weights.tolist() == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3]) and inputs.critic.weights[2] > 0
    only_corrections = objective.normalize_weights(PRESETS["ppo"], inputs[torch.tensor([2])], 0)
    assert only_corrections.policy_weights.tolist() == [0]


def test_dsrl_never_draws_a_correction_but_bootstraps_from_it():
    batch = with_excluded(make_batch([[[1], [1], [1]]]), [False, True, False])
    ended = replace(batch.episodes, end=torch.tensor([1]), length=torch.tensor([3]))
    buffer = TransitionBuffer(0.001, 0.9)
    assert buffer.add(replace(batch, episodes=ended, inputs={"row": torch.arange(3)})) == 2
    drawn = buffer.sample(50, torch.Generator().manual_seed(0))
    assert set(zip(drawn.inputs["row"].tolist(), drawn.next_inputs["row"].tolist(), strict=True)) == {(0, 1), (2, 2)}


def test_nothing_sleeps_on_a_shared_gpu():
    config = recipes.load("remote_ppo", POINT)
    for gpus in (1, 4):
        plan = place(config, Cluster(1, gpus))
        assert plan.overlaps(config) and not plan.sleepers and len(plan.env_shards) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "does not know its robot"),
        ([*POINT, "env.host=0.0.0.0"], "TRIGA_API_KEY"),
        ([*POINT, "rollout.horizon=8"], "whole episodes"),
        ([*POINT, "rollout.group_size=4"], "the same start"),
        ([*POINT, "warmup.episodes=2"], "no expert"),
        ([*POINT, "env.action_low=[6,6]"], "must not be above"),
        ([*POINT, "env.observations.joints=[2]"], "must be state, instruction, or a camera"),
        (["policy=pi0", "policy.path=owner/name"], "is for small policies"),
    ],
)
def test_a_mistake_is_refused_before_it_listens(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, "remote_ppo", *settings)
