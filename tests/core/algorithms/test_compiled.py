"""The algorithms with a buffer or a teacher give the same steps on the compiled path, which a GPU takes by default."""

import pytest

from common import train, write_model
from jobs import close


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "dsrl", "distill"])
def test_the_compiled_path_gives_the_plain_ones_step(algorithm, robot, text, vla, traced, tmp_path):
    settings = [{"dsrl": vla("pi0"), "distill": text}.get(algorithm, robot), f"algorithm={algorithm}"]
    if algorithm == "distill":
        settings += [f"teacher.path={write_model(tmp_path / 'teacher', 'qwen2')}"]
    else:
        settings += ["optim.minibatch_decisions=8", "algorithm.updates_per_decision=0.25", "replay.limit_gb=0.1"]
    settings += ["run.steps=1", "run.eval_every=0", "optim.eps=1e-4"]
    plain, compiled = (train(tmp_path / str(on), *settings, f"policy.compile={on}") for on in (False, True))
    assert compiled == close(plain, 1e-3) and plain[0]["grad_norm"] > 0
