"""A user's algorithm, in one file."""

import pytest
import torch

from common import ROOT, metrics, same, train, weights
from jobs import close, run
from ranks import on_ranks
from triga import cli
from triga.algorithms import Optimizer
from triga.config import OptimConfig
from triga.training import ranks

EXAMPLE = ["algorithm=grpo", f"algorithm.id={ROOT}/examples/own_algorithm.py:BestOfGroup"]
WITH_STATE = """
import torch
from triga.algorithms import Algorithm, Optimizer, ReplayBuffer

class PredictsReturns(Algorithm):
    def __init__(self, config, learner, rows):
        super().__init__(config, learner)
        torch.manual_seed(0)
        self.networks["guess"] = torch.nn.Linear(1, 1)
        self.optimizers["guess"] = Optimizer(config.optim, dict(self.networks.named_parameters()))
        self.buffer, self.rows = ReplayBuffer(config.replay.limit_gb), rows

    def train_step(self, batch, step):
        self.buffer.append({"return": batch.episodes.total_reward.float()[:, None]})
        returns = self.buffer.rows(self.buffer.draw(self.rows, torch.Generator().manual_seed(step)))["return"]
        loss = (self.networks["guess"](torch.ones_like(returns)) - returns).square().mean()
        loss.backward()
        self.optimizers["guess"].step(self.learner.lr_scale)
        return {"guess": loss}

class TorchOptimizer(PredictsReturns):
    def __init__(self, config, learner):
        super().__init__(config, learner, 1)
        self.optimizers["guess"] = torch.optim.Adam(self.networks.parameters())

class WantsReference(Algorithm):
    def train_step(self, batch, step):
        self.learner.score(self.learner.loader(batch), reference=True)

class LogsMany(Algorithm):
    def train_step(self, batch, step):
        return {"returns": batch.episodes.total_reward}

class Unfinished(Algorithm):
    pass
"""


def test_the_example_learns_to_walk(robot, tmp_path):
    settings = ["run.steps=15", "run.save_every=0", "rollout.groups=16", "env.num_envs=64", "optim.lr=1e-2"]
    lines = train(tmp_path, robot, *EXAMPLE, "eval.episodes=32", *settings)
    assert lines[0]["eval/success"] < 0.2 and lines[-1]["eval/success"] > 0.7 and lines[1]["kept_share"] == 0.25


def test_the_example_trains_a_language_model_alike_for_any_micro_batches(text, tmp_path):
    whole, parts = (
        train(tmp_path / str(tokens), text, *EXAMPLE, f"trainer.microbatch_tokens={tokens}", "optim.eps=1e-4")
        for tokens in (4096, 1)
    )
    assert parts == close(whole) and whole[-1]["grad_norm"] > 0


@pytest.mark.long
def test_the_example_gives_the_same_run_on_two_ranks(robot, tmp_path):
    expected = train(tmp_path / "one", robot, *EXAMPLE, "optim.eps=1e-4")
    run(tmp_path / "ray", robot, *EXAMPLE, "optim.eps=1e-4", "placement.trainer=cpu:2")
    assert metrics(tmp_path / "ray") == close(expected)


def test_its_networks_optimisers_and_buffer_resume_bit_for_bit(robot, tmp_path):
    (tmp_path / "own.py").write_text(WITH_STATE)
    settings = [robot, f"algorithm.id={tmp_path}/own.py:PredictsReturns", "algorithm.kwargs.rows=5", "run.eval_every=0"]
    unbroken = train(tmp_path / "unbroken", *settings, "run.steps=4")
    train(tmp_path / "run", *settings)
    assert train(tmp_path / "run", *settings, "run.steps=4") == unbroken
    states = [weights(tmp_path / name, step, "algorithm") for name, step in (("run", 4), ("unbroken", 4), ("run", 2))]
    assert same(states[0], states[1]) and not same(states[0], states[2])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Unfinished", "must be a subclass"),
        ("Optimizer", "must be a subclass"),
        ("TorchOptimizer", "must be a triga.algorithms.Optimizer"),
        ("WantsReference", "Set algorithm.kl_coef"),
        ("LogsMany", "a dict of single numbers"),
        ("PredictsReturns", "argument: 'rows'"),
    ],
)
def test_a_mistake_gets_one_message(name, message, robot, tmp_path, capsys):
    (tmp_path / "own.py").write_text(WITH_STATE)
    assert cli.main(["train", str(robot), f"algorithm.id={tmp_path}/own.py:{name}", f"run.dir={tmp_path}/run"]) == 2
    assert message in capsys.readouterr().err


def step_with_a_gradient_on_one_rank():
    used, unused = torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(1))
    optimizer = Optimizer(OptimConfig(lr=0.5), {"used": used, "unused": unused})
    if ranks.rank() == 1:
        used.grad = torch.ones(1)
    optimizer.step(1.0)
    return used.item(), {key.partition("/")[0] for key in optimizer.state()}


@pytest.mark.slow
def test_its_optimiser_keeps_the_ranks_alike_when_one_has_no_gradient(tmp_path):
    results = on_ranks(2, {"step": step_with_a_gradient_on_one_rank}, tmp_path)
    assert [each["step"] for each in results] == [(pytest.approx(-0.5), {"used"})] * 2
