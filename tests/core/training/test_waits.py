"""How often an update makes the host wait for the device, counted on `meta`, which holds no value to read."""

from contextlib import nullcontext

import pytest
import torch

from ranks import collect
from transfers import META, Transfers
from triga import builders
from triga.config import recipes
from triga.device import Compute
from triga.workers import roles


def transfers(recipe, monkeypatch, *settings):
    config = recipes.load(str(recipe), settings)
    spec, batch = collect(config)
    policy = roles.build_policy(config, spec, Compute(torch.device("cpu"), torch.float32))
    with monkeypatch.context() as patch:
        patch.setattr(Compute, "autocast", lambda self: nullcontext())
        patch.setattr(torch.optim.AdamW, "step", lambda self: None)  # its fused kernel knows no `meta`
        trainer = builders.trainer(config).build(policy.to(META), Compute(META, torch.float32))
        with Transfers() as mode:
            trainer.train_step(batch, 1)
    return mode.counts


def test_the_count_sees_each_kind_of_wait():
    with Transfers() as mode:
        there = torch.ones(3).to(META)
        there[torch.tensor([1])].sum().item(), there.tolist()
    assert mode.counts == {"blocking uploads": 2, "reads": 2}


@pytest.mark.parametrize(
    "settings", [[], ["trainer.microbatch_tokens=1", "optim.minibatch_decisions=3", "optim.epochs=3"]]
)
def test_a_step_reads_twice_however_many_updates_and_micro_batches_it_has(recipe, settings, monkeypatch):
    """The log-prob gap before the first update, and the metrics after the last."""
    counts = transfers(recipe, monkeypatch, *settings)
    assert counts.pop("uploads") > 0 and counts == {"reads": 2}
