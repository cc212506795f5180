"""How often an update makes the host wait for the device, counted on `meta`, which holds no value to read."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ranks import collect
from triga import builders
from triga.config import recipes
from triga.device import Compute
from triga.workers import roles

META, aten = torch.device("meta"), torch.ops.aten


class Transfers(TorchDispatchMode):
    """An operation whose result's shape depends on values, such as `nonzero`, raises on `meta` by itself."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        there, here = any(t.is_meta for t in tensors), any(not t.is_meta and t.dim() for t in tensors)
        to = kwargs.get("device") if function is aten._to_copy.default else None
        if there and function is aten._local_scalar_dense.default:
            self.counts["reads"] += 1
            return 0.0
        if there and to == torch.device("cpu"):
            self.counts["reads"] += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if here and (there or to == META):
            self.counts["uploads" if kwargs.get("non_blocking") else "blocking uploads"] += 1
        return function(*args, **kwargs)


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
