"""One update of a real trainer, and its comparison with another."""

import pytest

from common import same
from ranks import moments, relative_error, started, tensors

SEVEN = ["rollout.groups=1", "rollout.group_size=7", "trainer.microbatch_tokens=40"]
EXACT = ["optim.beta1=0", "optim.max_grad_norm=0.05", "optim.eps=1e-4", "trainer.bucket_mb=0.01"]


def update(config, spec, batch, step=1, load=None, save=None, gpu=False):
    trainer, before = started(config, spec, load, gpu)
    metrics = trainer.train_step(batch, step).metrics
    if save:
        save.mkdir(exist_ok=True)
        trainer.save(save)
    return {"before": before, "gradient": moments(trainer), "after": tensors(trainer), "metrics": metrics}


def check(actual, expected, tolerance=1e-4):
    assert expected["metrics"]["grad_norm"] > 0 and not same(expected["before"], expected["after"])
    assert same(actual["before"], expected["before"])
    assert relative_error(actual["gradient"], expected["gradient"]) < tolerance
    assert actual["metrics"] == pytest.approx(expected["metrics"], rel=tolerance, abs=tolerance / 10)
    assert relative_error(actual["after"], expected["after"]) < tolerance
