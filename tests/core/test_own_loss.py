"""`algorithm.loss`: a user's function in place of the clipped surrogate."""

import pytest

from common import ROOT
from ranks import build, collect, moments, relative_error
from triga import UserError
from triga.config import recipes


def gradient(recipe, *settings):
    config = recipes.load(str(recipe), ["optim.beta1=0", "optim.max_grad_norm=1e9", *settings])
    spec, batch = collect(config)
    trainer = build(config, spec)
    trainer.train_step(batch, 1)
    return moments(trainer)


def own(folder, source):
    (folder / "loss.py").write_text(source)
    return f"algorithm.loss={folder / 'loss.py'}:loss"


def test_it_gives_the_gradient_that_it_states_for_any_micro_batches(recipe, tmp_path):
    """Before the first update every ratio is 1, and the example is the plain policy gradient."""
    plain, example = gradient(recipe, "algorithm=grpo"), f"algorithm.loss={ROOT}/examples/own_loss.py:cispo"
    assert relative_error(gradient(recipe, "algorithm=grpo", example, "trainer.microbatch_tokens=1"), plain) < 1e-4
    tripled = gradient(
        recipe, "algorithm=grpo", own(tmp_path, "def loss(ratio, advantage, **_): return -3 * ratio * advantage")
    )
    assert relative_error(tripled, {name: 3 * tensor for name, tensor in plain.items()}) < 1e-4


def test_flat_groups_reach_it(text, tmp_path):
    likelihood = own(tmp_path, "def loss(logprob, **_): return -logprob")
    flat = ["reward.function=null", "algorithm.aggregation=mean"]
    assert not any(tensor.any() for tensor in gradient(text, *flat).values())
    whole, apart = (gradient(text, *flat, likelihood, f"trainer.microbatch_tokens={n}") for n in (999, 1))
    assert relative_error(whole, apart) < 1e-4
    assert relative_error(whole, gradient(text, *flat, likelihood, "rollout.groups=1")) > 0.1  # the second group counts


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def loss(x): return x", "is called with ratio, advantage and logprob"),
        ("def loss(ratio, **_): return ratio.mean()", "an entry for each token"),
        ("def loss(advantage, **_): return advantage", "with a gradient"),
        ("def lose(): pass", "Did you mean lose"),
    ],
)
def test_a_mistake_in_it_is_named(robot, source, message, tmp_path):
    with pytest.raises(UserError, match=message):
        gradient(robot, own(tmp_path, source))
