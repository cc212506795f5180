"""Exporting a run, and loading its trained policy to compare with."""

from ranks import collect
from triga import cli
from triga.config import recipes
from triga.device import Compute
from triga.training import store
from triga.workers import roles


def export(run, to, *options):
    assert cli.main(["export", str(run), "--to", str(to), *options]) == 0
    return to


def trained(run, step=1):
    """The trainer's policy."""
    config = recipes.load(str(run / "config.yaml"))
    policy = roles.build_policy(config, collect(config)[0], Compute.detect("float32", gpu=False))
    store.fill(policy.tensors(), store.load(run / f"checkpoints/step_{step}", "policy"))
    return policy
