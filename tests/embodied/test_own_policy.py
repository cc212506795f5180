"""A user's own policy, and the usual mistakes in one."""

import pytest

from common import ROOT, train
from triga import cli


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("means", "must give a pair"),
        ("means[:, :0], values", "must give self.outputs="),
        ("means, values[:, 0]", "must give spec.chunk="),
        ("means, None", "algorithm=ppo needs values"),
    ],
)
def test_each_is_a_message_before_the_run_begins(robot, result, message, tmp_path, capsys):
    wrong = f"""
class Wrong(Residual):
    def predict(self, inputs):
        means, values = super().predict(inputs)
        return {result}
"""
    (tmp_path / "wrong.py").write_text((ROOT / "examples/own_policy.py").read_text() + wrong)
    settings = ["policy=own", f"policy.id={tmp_path}/wrong.py:Wrong", f"run.dir={tmp_path}/run"]
    assert cli.main(["train", str(robot), *settings]) == 2 and message in capsys.readouterr().err
    assert not (tmp_path / "run/metrics.jsonl").exists()


CATEGORICAL = ROOT / "examples/own_distribution.py"
CARTPOLE = ["gymnasium_ppo_mlp", "policy=own", "env.processes=1", "eval.record=0", "eval.episodes=8"]


def test_the_categorical_example_learns(tmp_path):
    first, *_, last = train(tmp_path, *CARTPOLE, f"policy.id={CATEGORICAL}:Categorical", "run.steps=3")
    assert last["logprob_gap"] < 1e-5
    assert last["eval/return"] > 2 * first["eval/return"]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("self.max_tokens = spec.chunk", "pass", "must set max_tokens"),
        ("Ragged.of(column.flatten(), self._lengths(logprobs))", "column", "must give ragged columns"),
    ],
)
def test_a_mistake_in_a_whole_policy_is_a_message(right, wrong, message, tmp_path, capsys):
    (tmp_path / "wrong.py").write_text(CATEGORICAL.read_text().replace(right, wrong))
    assert cli.main(["train", *CARTPOLE, f"policy.id={tmp_path}/wrong.py:Categorical", f"run.dir={tmp_path}/run"]) == 2
    assert message in capsys.readouterr().err
