"""The usual mistakes in a user's `predict`."""

import pytest

from common import ROOT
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
