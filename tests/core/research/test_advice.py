"""Runs that are broken on purpose get the right advice. The `learn` suite checks that the small recipes get none."""

import re

import pytest

from common import ROOT, train
from triga.results.report import advice
from triga.results.report.runs import RunSummary

REACH = f"""
import sys; sys.path.append("{ROOT / "examples"}")
import gymnasium, own_env

def unpaid():
    return gymnasium.wrappers.TransformReward(own_env.Reach(), lambda reward: 0.0)

def scaled(limit):
    env = own_env.Reach()
    env.action_space = gymnasium.spaces.Box(-limit, limit, (2,))
    return env
"""


def advised(folder, capsys):
    """The advice in a run's last lines, which its report must have too."""
    said = re.findall(r"^advice: (.*)", capsys.readouterr().err.partition("Files are in")[2], re.MULTILINE)
    assert (folder / "report.html").read_text().count('class="warning"') == len(said)
    return said


def test_a_tool_that_mostly_fails_is_named():
    def said(errors):
        counts = {"tool/calls": 5, "tool/errors": errors, "tool/search/calls": 2, "tool/search/errors": errors}
        lines = [{"step": step, **counts, "tool/add/calls": 3, "tool/add/errors": 0} for step in (1, 2)]
        return advice.by_kind(RunSummary("", None, {}, lines, [], [])).get("tools")

    assert said(1.5).startswith("75% of recent calls of the tool search fail")
    assert said(0.5) is None


def test_zero_reward(tmp_path, capsys):
    (tmp_path / "broken.py").write_text(REACH)
    small = ["env.num_envs=4", "eval.record=0", "eval.episodes=4", "run.steps=21", "optim.epochs=1"]
    train(tmp_path / "run", "gymnasium_ppo_mlp", f"env.id={tmp_path}/broken.py:unpaid", *small)
    said = capsys.readouterr().err
    assert re.search(r"step 20/21.*\nadvice: No episode has earned any reward.*run.init_from.\nstep 21/21", said)
    assert said.count("advice:") == 2 and "earned any reward" in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_a_learning_rate_100_times_too_high(tmp_path, capsys):
    train(tmp_path, "gymnasium_ppo_mlp", "optim.lr=0.1", "run.steps=10", "run.eval_every=0")
    assert re.search(r"too far.*Lower optim.lr, which is 0.1, .*algorithm.target_kl", advised(tmp_path, capsys)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "log_std", "sign"), [(0.001, -0.5, "too narrow"), (10.0, -0.5, "too wide"), (0.01, 2, "saturated")]
)
def test_a_wrong_action_scale(limit, log_std, sign, tmp_path, capsys):
    (tmp_path / "broken.py").write_text(REACH)
    broken = [f"env.id={tmp_path}/broken.py:scaled", f"env.kwargs.limit={limit}", f"policy.log_std={log_std}"]
    train(tmp_path / "run", "gymnasium_ppo_mlp", *broken, "run.eval_every=0")
    (said,) = advised(tmp_path / "run", capsys)
    assert sign in said and "action space of env.id" in said


def test_an_answer_format_that_is_never_marked(text, tmp_path, capsys):
    train(tmp_path, text, "reward.function=null", "run.steps=3", "run.eval_every=0")
    (said,) = advised(tmp_path, capsys)
    assert "100% of recent completions have no answer" in said and "reward.answer=whole" in said


@pytest.mark.parametrize(
    ("curves", "settings", "kinds"),
    [
        ({"explained_variance": [0.0] * 20}, {}, ["critic"]),
        ({"explained_variance": [0.0] * 19}, {}, []),
        ({"explained_variance": [0.0] * 20, "success": [0.9] * 20}, {}, []),
        ({"entropy": [2, 1, 0.5, 0.1]}, {}, ["entropy"]),
        ({"entropy": [2, 1, 0.5, 0.1], "success": [0, 0, 1, 1]}, {}, []),
        ({"entropy": [0.9, 0.5, 0.2, 0.05], "action/saturated": [0.1] * 4}, {}, []),
        ({"entropy": [0.9, 0.5, -0.2, -1.0]}, {}, ["entropy"]),
        ({"approx_kl": [0.01] * 4, "clip_fraction": [0.6] * 4}, {}, ["large updates"]),
        ({"approx_kl": [0.01] * 4, "clip_fraction": [0.6] * 4}, {"algorithm.clip_high": 4e-4}, []),
        ({"approx_kl": [9, 0, 0, 0]}, {}, ["large updates"]),
        ({"approx_kl": [9, 0, 0, 0], "success": [1] * 4}, {}, []),
        ({"approx_kl": [0] * 4, "entropy": [2.1, 0.3, 0.3, 0.3], "flat_groups": [0.8] * 4}, {}, ["large updates"]),
        ({"reward": [0.0] * 4, "flat_groups": [1.0] * 4}, {}, ["no reward"]),
        ({"reward": [0.0] * 4}, {"smoke": True}, []),
        ({"reward": [0.0] * 4}, {"algorithm.advantage": "imitate"}, []),
        ({"no_answer": [1.0] * 4}, {"reward.function": "own.py:reward"}, []),
        ({"flat_groups": [0.9] * 4, "success": [1.0] * 4, "eval/success": [0.95] * 4}, {}, []),
        ({"flat_groups": [0.9] * 4, "success": [1.0] * 4, "eval/success": [0.5] * 4}, {}, ["flat groups"]),
        ({"success": [0.4] * 10, "episodes": [32] * 10}, {}, ["few episodes"]),
        ({"success": [0.4] * 9, "episodes": [32] * 9}, {}, []),
        ({"success": [0.4] * 10, "episodes": [128] * 10}, {}, []),
        (
            {"success": [0.4] * 10, "episodes": [128] * 10, "task/a/success": [0] * 10, "task/b/success": [1] * 10},
            {},
            ["few episodes"],
        ),
        ({"success": [0.4] * 5 + [0.6] * 5, "episodes": [32] * 10}, {}, []),
        ({"success": [0.3] * 10, "episodes": [32] * 10, "eval/success": [0.7] * 10}, {}, ["noise"]),
        ({"success": [0.6] * 10, "eval/success": [0.7] * 10}, {}, []),
        ({"success": [0.4] * 10, "episodes": [128] * 10, "clip_fraction": [0.33] * 10}, {}, ["clipping"]),
        ({"success": [0.4] * 10, "episodes": [32] * 10, "clip_fraction": [0.33] * 10}, {}, ["few episodes"]),
        ({"success": [0.4] * 5 + [0.6] * 5, "clip_fraction": [0.33] * 10}, {}, []),
    ],
)
def test_each_sign_counts_only_where_it_is_a_fault(curves, settings, kinds):
    lines = [dict(zip(curves, values, strict=True)) for values in zip(*curves.values(), strict=True)]
    assert list(advice.by_kind(RunSummary("", None, settings, lines, [], []))) == kinds
