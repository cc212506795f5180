"""SAC and RLPD: against Stable-Baselines3, on toy tasks, across ranks, and across a kill."""

import json
import re
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import triga
from common import ROOT, metrics, same, train, weights
from forked import Forked
from jobs import close, run
from ranks import build, collect, on_ranks, tensors
from triga import UserError, cli
from triga.algorithms.critics import shifted
from triga.algorithms.sac import Minibatch
from triga.algorithms.transitions import Transitions
from triga.config import recipes
from triga_envs import Spec

SMALL = ["algorithm=sac", "algorithm.critic_width=16", "optim.minibatch_decisions=16", "rollout.horizon=4"]
WALK = ["gymnasium_sac_mlp", f"env.id={ROOT}/tests/support/toy.py:Walk", "env.chunk=2", "eval.record=0"]


@torch.no_grad()
def paired_weights(ours, theirs):
    """Yield each of our tensors, or a view of one, with Stable-Baselines3's."""
    layers = ours.learner.policy.actor
    for own, other in zip(layers[:3:2], theirs.actor.latent_pi[::2], strict=True):
        yield from ((own.weight, other.weight), (own.bias, other.bias))
    for rows, other in ((slice(2), theirs.actor.mu), (slice(2, 4), theirs.actor.log_std)):
        yield from ((layers[4].weight[rows], other.weight), (layers[4].bias[rows], other.bias))
    for critics, others in ((ours.critics, theirs.critic), (ours.targets, theirs.critic_target)):
        for member, network in enumerate(others.q_networks):
            for own, other in zip((critics.first, critics.second, critics.last), network[::2], strict=True):
                yield from ((own.weight[member].T, other.weight), (own.bias[member, 0], other.bias))
    yield ours.log_alpha, theirs.log_ent_coef


def test_updates_match_stable_baselines3s_on_the_same_batch_and_weights(monkeypatch):
    settings = ["policy.width=32", "algorithm.critic_width=32", "optim.max_grad_norm=1e9"]
    config = recipes.load("gymnasium_sac_mlp", settings)
    ours = build(config, Spec(["task"], range(1), range(1), 1, {"state": (5,)}, (2,))).algorithm
    env = gymnasium.make("Pendulum-v1")
    env.observation_space, env.action_space = gymnasium.spaces.Box(-9, 9, (5,)), gymnasium.spaces.Box(-1, 1, (2,))
    options = {"tau": config.algorithm.tau, "gamma": config.algorithm.gamma, "policy_kwargs": {"net_arch": [32, 32]}}
    theirs = SAC("MlpPolicy", env, config.optim.lr, buffer_size=10, seed=0, device="cpu", **options)
    theirs.set_logger(Logger(None, []))
    for own, other in paired_weights(ours, theirs):
        own.data.copy_(other)
    before = [own.clone() for own, _ in paired_weights(ours, theirs)]

    for update in range(5):
        states, next_states = torch.randn(2, 64, 5)
        actions, rewards, dones = torch.rand(64, 2) * 2 - 1, torch.randn(64), (torch.rand(64) < 0.3).float()
        batch = ReplayBufferSamples(states, actions, next_states, dones[:, None], rewards[:, None])
        monkeypatch.setattr(theirs.replay_buffer, "sample", lambda *_, batch=batch, **__: batch)
        torch.manual_seed(update)
        noise, next_noise = torch.empty(64, 2).normal_(), torch.empty(64, 2).normal_()
        torch.manual_seed(update)
        theirs.train(1, 64)
        inputs, discounts = {"state": states, "chunk": actions[:, None]}, config.algorithm.gamma * (1 - dones)
        ours.update(
            Minibatch(Transitions(inputs, rewards, discounts, {"state": next_states}), noise, next_noise, None, 64)
        )
        terms, logged = ours.learner._step.updates[-1].terms, theirs.logger.name_to_value
        assert float(terms["loss/critic"]) == pytest.approx(logged["train/critic_loss"], rel=1e-4)
        assert float(terms["loss/policy"]) == pytest.approx(logged["train/actor_loss"], rel=1e-4)
    for start, (own, other) in zip(before, paired_weights(ours, theirs), strict=True):
        assert (own - other).norm() < 0.01 * (own - start).norm()


def test_sac_learns_to_walk_in_chunks_and_its_export_acts_as_its_run_does(robot, tmp_path):
    settings = ["algorithm.critic_width=32", "optim.minibatch_decisions=64", "optim.lr=1e-2", "rollout.horizon=20"]
    settings += ["algorithm.initial_alpha=0.05", "algorithm.gamma=0.8", "algorithm.tau=0.1", "eval.episodes=32"]
    lines = train(tmp_path / "run", robot, "algorithm=sac", *settings, "run.steps=12", "run.eval_every=12")
    assert lines[0]["eval/success"] < 0.2 and lines[-1]["eval/success"] > 0.8
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0
    assert json.loads((tmp_path / "export/triga.json").read_text())["policy"]["squash"]
    ours, exported = (
        triga.load_policy(tmp_path / name).infer({"state": [0.9, -0.9]})["actions"] for name in ("run", "export")
    )
    assert np.array_equal(ours, exported) and np.abs(ours).max() <= 1 and ours[0, 0] < -0.5 < 0.5 < ours[0, 1]


PIXELS = """
import torch
from triga_embodied.encoder import ObservationEncoder
from triga_embodied.gaussian import GaussianPolicy

class Looks(GaussianPolicy):
    def __init__(self, config, spec, critic):
        super().__init__(config, spec)
        self.encoder = ObservationEncoder({"image": torch.zeros(1, *spec.shapes["image"], dtype=torch.uint8)})
        self.last = torch.nn.Linear(self.encoder.features, self.outputs)

    def prepare(self, obs):
        return {"image": obs["image"]}

    def predict(self, inputs):
        return self.last(self.encoder(inputs)), None
"""


@pytest.mark.slow
def test_sac_learns_from_pixels(tmp_path):
    (tmp_path / "looks.py").write_text(PIXELS)
    settings = ["env=signal", "policy=own", f"policy.id={tmp_path}/looks.py:Looks", "env.num_envs=16", "eval.record=0"]
    settings += ["algorithm.gamma=0", "algorithm.initial_alpha=0.02", "optim.minibatch_decisions=32"]
    lines = train(tmp_path / "run", "gymnasium_sac_mlp", *settings, "rollout.horizon=2", "run.steps=22")
    assert abs(lines[0]["eval/return"]) < 0.3 and lines[-1]["eval/return"] > 0.8
    assert lines[-1]["replay/gb"] * 1e9 / lines[-1]["replay/decisions"] < 1.2 * 16 * 16 * 3


def test_the_small_vla_takes_sac_steps(tmp_path):
    settings = ["env=signal", "env.steps=3", "policy=smallvla", "smoke=true", "run.save_every=1", "run.eval_every=0"]
    lines = train(tmp_path, "gymnasium_sac_mlp", *settings, "rollout.horizon=4", "optim.minibatch_decisions=8")
    before, after = (weights(tmp_path, step, "algorithm") | weights(tmp_path, step) for step in (1, 2))
    for name in ("see.0.weight", "critics.encoder.cameras.image.0.weight", "targets.encoder.cameras.image.0.weight"):
        assert not torch.equal(before[name], after[name]) and lines[-1]["grad_norm"] > 0


def test_a_shift_moves_a_frame_and_repeats_its_edge():
    frame = torch.arange(9, dtype=torch.uint8).view(1, 3, 3, 1)
    assert shifted(frame, torch.tensor([[1, -1]]))[0, ..., 0].tolist() == [[3, 3, 4], [6, 6, 7], [6, 6, 7]]


def after_a_step(config, spec, batch):
    trainer = build(config, spec)
    logged = trainer.train_step(batch, 1).metrics
    return tensors(trainer) | {name: tensor.detach() for name, tensor in trainer.algorithm.state().items()}, logged


@pytest.mark.slow
def test_any_number_of_ranks_makes_the_same_updates(robot, tmp_path):
    ensemble = ["algorithm.critics=3", "algorithm.critic_layer_norm=true", "algorithm.actor_every=2", "optim.eps=1e-4"]
    config = recipes.load(str(robot), [*SMALL, *ensemble, "optim.minibatch_decisions=7"])
    work = partial(after_a_step, config, *collect(config))
    expected, logged = work()
    assert logged["critic_updates"] > logged["updates"] > 1
    for results in on_ranks(2, {"step": work}, tmp_path):
        torch.testing.assert_close(results["step"][0], expected, rtol=1e-3, atol=1e-5)
        assert [results["step"][1]] == close([logged], 1e-3)


def everything_saved(folder, step):
    return weights(folder, step) | weights(folder, step, "optimizer") | weights(folder, step, "algorithm")


@pytest.mark.slow
def test_it_resumes_bit_for_bit_after_sigkill_with_a_buffer_that_has_wrapped(robot, tmp_path):
    settings = [robot, *SMALL, "replay.limit_gb=3e-6", "run.steps=60", "run.save_every=3", "run.keep_checkpoints=1"]
    unbroken = train(tmp_path / "unbroken", *settings)
    assert unbroken[9]["replay/decisions"] == unbroken[-1]["replay/decisions"] > unbroken[2]["replay/decisions"]
    with Forked("train", *settings, f"run.dir={tmp_path / 'run'}") as job:
        assert job.until_step(14)
        job.signal(signal.SIGKILL)
        assert job.wait() == -signal.SIGKILL and 9 <= job.folder.latest() < 60
    assert train(tmp_path / "run", *settings) == unbroken
    assert same(everything_saved(tmp_path / "run", 60), everything_saved(tmp_path / "unbroken", 60))


@pytest.mark.long
def test_two_ranks_on_ray_give_the_one_process_run_and_go_on_with_lag(robot, tmp_path):
    settings = [robot, *SMALL, "optim.eps=1e-4", "run.eval_every=0", "run.steps=3"]
    expected = train(tmp_path / "one", *settings)
    run(tmp_path / "ray", *settings, "placement.trainer=cpu:2", "placement.take_turns=true")
    assert metrics(tmp_path / "ray") == close(expected, 1e-3)
    run(tmp_path / "ray", *settings, "placement.trainer=cpu:2", "run.max_lag=2", "run.steps=8")
    lagged = metrics(tmp_path / "ray")[3:]
    assert max(line["lag"] for line in lagged) in (1, 2) and all(line["grad_norm"] > 0 for line in lagged)
    assert lagged[0]["replay/decisions"] > expected[-1]["replay/decisions"]


def test_whole_episodes_stream_under_lag(robot, tmp_path):
    lines = train(tmp_path, robot, *SMALL, "rollout.horizon=null", "run.max_lag=2", "run.steps=5", "run.eval_every=0")
    assert all(line["episodes"] == 8 and line["grad_norm"] > 0 for line in lines)
    assert sum(line["critic_updates"] for line in lines) < lines[-1]["replay/decisions"]


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demonstrations") / "walk"
    assert cli.main(["record", *WALK, "--expert", "--episodes", "12", "--to", str(folder)]) == 0
    return folder


@pytest.mark.parametrize("early_end", ["terminate", "truncate"])
def test_rlpd_draws_half_of_each_update_from_demonstrations(demonstrations, early_end):
    settings = [*WALK[1:], "algorithm=rlpd", f"replay.demonstrations={demonstrations}", f"env.early_end={early_end}"]
    config = recipes.load(WALK[0], [*settings, "rollout.horizon=4"])
    spec, batch = collect(config)
    rlpd = build(config, spec).algorithm
    rlpd.transitions.add(batch)
    minibatch = rlpd.draw(torch.Generator().manual_seed(0))
    states, actions = (minibatch.transitions.inputs[name] for name in ("state", "chunk"))
    is_experts = (actions[:, 0] - (-2 * states).clamp(-1, 1)).abs().amax(1) < 0.01
    assert is_experts.tolist() == [False] * 64 + [True] * 64 and len(minibatch.target_critics) == 2

    shown = minibatch.transitions.sliced(slice(64, None))
    goes_on = shown.discounts > 0
    assert goes_on.all() == (early_end == "truncate") and goes_on.any()
    # A demonstrated action at a limit is moved inside it by 0.005.
    whole = (shown.discounts - config.algorithm.gamma**2).abs() < 1e-6
    after_one = shown.inputs["state"] + 0.3 * shown.inputs["chunk"][:, 0]
    after_two = after_one + 0.3 * shown.inputs["chunk"][:, 1]
    torch.testing.assert_close(shown.next_inputs["state"][whole], after_two[whole], atol=0.004, rtol=0)
    rewards = -after_one.norm(dim=1) - config.algorithm.gamma * after_two.norm(dim=1)
    assert whole.any() and torch.allclose(shown.rewards[whole], rewards[whole], atol=0.007)


NOISY = """
from toy import Walk

class Noisy(Walk):
    def expert(self, rng):
        return -self.position, -self.position + rng.uniform(-0.3, 0.3, 2)
"""


def test_rlpd_learns_from_the_action_that_ran_and_not_from_the_experts_label(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"), prepend=":")
    (tmp_path / "noisy.py").write_text(NOISY)
    noisy = f"env.id={tmp_path}/noisy.py:Noisy"
    assert cli.main(["record", WALK[0], noisy, "--expert", "--episodes", "4", "--to", str(tmp_path / "data")]) == 0
    config = recipes.load(WALK[0], [noisy, f"replay.demonstrations={tmp_path / 'data'}"])
    spec = Spec(["walk"], range(1), range(1), 1, {"state": (2,)}, (2,))
    shown = build(config, spec).algorithm.demonstrations.sample(32, torch.Generator().manual_seed(0))
    goes_on, actions = shown.discounts > 0, shown.inputs["chunk"][:, 0]
    moved = shown.next_inputs["state"] - shown.inputs["state"]
    assert goes_on.any() and (actions + shown.inputs["state"]).abs().max() > 0.1
    torch.testing.assert_close(moved[goes_on], 0.3 * actions[goes_on], atol=0.002, rtol=0)


def test_sac_starts_from_the_actions_of_a_policy_that_was_not_squashed(robot, tmp_path):
    train(tmp_path / "sft", robot, "algorithm=sft", "optim.lr=3e-2", "run.steps=6", "run.eval_every=0")
    train(tmp_path / "sac", robot, *SMALL, f"run.init_from={tmp_path / 'sft'}", "run.steps=0")
    before, after = (
        triga.load_policy(tmp_path / name).infer({"state": [0.4, -0.4]})["actions"] for name in ("sft", "sac")
    )
    assert np.abs(before).min() > 0.2 and np.allclose(np.tanh(before), after, atol=1e-5)


def test_an_update_whose_critics_have_no_finite_gradient_is_counted_as_skipped(robot):
    config = recipes.load(str(robot), SMALL)
    spec, batch = collect(config)
    trainer = build(config, spec)
    before = tensors(trainer)["actor.0.weight"]
    trainer.algorithm.targets.last.bias.fill_(torch.inf)
    assert trainer.train_step(batch, 1).skipped_share == 1 and torch.equal(tensors(trainer)["actor.0.weight"], before)


def test_demonstrations_of_another_task_are_refused(demonstrations, tmp_path):
    with pytest.raises(UserError, match=r"replay.demonstrations=.*its actions have 2 numbers, and Pendulum-v1's 1"):
        train(tmp_path, "gymnasium_sac_mlp", "algorithm=rlpd", f"replay.demonstrations={demonstrations}")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("gymnasium_sac_mlp algorithm=rlpd", "algorithm=rlpd needs replay.demonstrations"),
        ("gymnasium_sac_mlp env.id=CartPole-v1", "CartPole-v1 takes choices. Use algorithm=ppo"),
        ("gymnasium_sac_mlp algorithm.target_critics=3", "is more than algorithm.critics=2"),
        ("gymnasium_sac_mlp policy.squash=false", "needs a squashed policy"),
        ("gymnasium_sac_mlp algorithm=dsrl", "cannot train policy.head=gaussian. Set policy.head=flow"),
        ("gymnasium_sac_mlp trainer.cpu_offload=true", "each rank holds its small networks whole"),
        ("gymnasium_ppo_mlp replay.demonstrations=owner/data", "are for algorithm=rlpd, sac or recap"),
        ("arithmetic_grpo_smollm algorithm=sac", "cannot train policy=causal_lm. Those that can are: ppo, grpo"),
    ],
)
def test_a_mistake_gets_one_message(command, message, tmp_path, capsys):
    assert cli.main(["train", *command.split(), f"run.dir={tmp_path}"]) == 2 and message in capsys.readouterr().err


def test_the_runner_and_the_collectors_never_read_the_algorithms_settings():
    files = [path for package in ("runner", "rollout") for path in (ROOT / "core/triga" / package).glob("*.py")]
    assert len(files) > 15 and not [
        path.name for path in files if re.search(r"config\.algorithm\b(?! import)", path.read_text())
    ]
