"""`trainer.precision=float16`: its loss scale keeps small gradients, and an overflow costs no update."""

from functools import partial

import pytest
import torch

from common import same, train, weights
from ranks import build, collect, moments, on_ranks, relative_error, tensors
from triga import UserError
from triga.config import recipes
from triga.training import loss_scale
from updates import update

HALF = "trainer.precision=float16"
EXACT = ["optim.beta1=0", "optim.max_grad_norm=1e9"]


def gradient(text, *settings):
    spec, batch = collect(recipes.load(str(text), EXACT))
    trainer = build(recipes.load(str(text), [*EXACT, *settings]), spec)
    trainer.train_step(batch, 1)
    return moments(trainer), trainer


def test_the_scale_keeps_gradients_that_float16_would_round_to_zero(text, tmp_path, monkeypatch):
    (tmp_path / "faint.py").write_text("def loss(ratio, advantage, logprob):\n    return -1e-6 * ratio * advantage\n")
    faint = f"algorithm.loss={tmp_path / 'faint.py'}:loss"
    expected, _ = gradient(text, faint)
    assert relative_error(gradient(text, faint, HALF)[0], expected) < 0.02
    monkeypatch.setattr(loss_scale, "_FIRST", 1.0)
    assert relative_error(gradient(text, faint, HALF)[0], expected) > 0.3


@pytest.mark.slow
def test_an_update_that_overflows_is_made_again_on_one_rank_and_on_two(text, tmp_path):
    (tmp_path / "loud.py").write_text("def loss(ratio, advantage, logprob):\n    return -1e3 * ratio * advantage\n")
    loud = f"algorithm.loss={tmp_path / 'loud.py'}:loss"
    expected, (actual, trainer) = gradient(text, loud)[0], gradient(text, loud, HALF)
    assert relative_error(actual, expected) < 0.02 and trainer._loss_scale.value < 2**12
    assert {int(tensor) for name, tensor in trainer._optimizer.state().items() if name.endswith("/step")} == {1}
    work = partial(update, recipes.load(str(text), [*EXACT, loud, HALF]), *collect(recipes.load(str(text), EXACT)))
    for rank in on_ranks(2, {"loud": work}, tmp_path / "ranks"):
        assert relative_error(rank["loud"]["gradient"], expected) < 0.02


def test_a_gradient_that_no_scale_mends_is_skipped_and_leaves_the_scale_as_it_was(text, tmp_path):
    (tmp_path / "broken.py").write_text("def loss(ratio, advantage, logprob):\n    return ratio / 0\n")
    config = recipes.load(str(text), [f"algorithm.loss={tmp_path / 'broken.py'}:loss", HALF])
    spec, batch = collect(config)
    trainer = build(config, spec)
    before = tensors(trainer)
    assert trainer.train_step(batch, 1).skipped_share == 1 and same(tensors(trainer), before)
    assert trainer._loss_scale.value == 2**16


def test_a_resumed_run_has_its_scale_and_float32_weights(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_FIRST", 4.0)
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", 2)
    settings = [recipe, HALF, "run.eval_every=0"]
    unbroken = train(tmp_path / "unbroken", *settings, "run.steps=4")
    train(tmp_path / "broken", *settings, "run.steps=3")
    assert train(tmp_path / "broken", *settings, "run.steps=4") == unbroken
    last = weights(tmp_path / "broken", 4)
    assert same(last, weights(tmp_path / "unbroken", 4)) and not same(last, weights(tmp_path / "broken", 3))
    assert weights(tmp_path / "broken", 4, "loss_scale")["scale"] == 16
    assert torch.float16 not in {tensor.dtype for tensor in last.values()}


def test_megatron_refuses_it(text):
    with pytest.raises(UserError, match=r"megatron does not take trainer\.precision=float16"):
        recipes.load(str(text), ["trainer=megatron", HALF])


def test_a_recipe_for_a_laptop_has_the_same_arithmetic_on_a_gpu():
    small = [name for name, recipe in recipes.shipped().items() if recipe.needs.startswith("2 CPU cores")]
    configs = [recipes.build(name, ["env.id=owner/data"] * ("_sft_" in name)) for name in small]
    assert len(small) >= 5 and {config.trainer.precision for config in configs} == {"float32"}


def test_a_run_that_left_the_precision_to_auto_resumes_once_its_recipe_says_float32(robot, tmp_path):
    train(tmp_path, robot)
    assert len(train(tmp_path, robot, "trainer.precision=float32", "run.steps=3")) == 4
