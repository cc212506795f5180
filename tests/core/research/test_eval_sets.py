"""Named evaluations, and how they, later ones and sweeps appear in the report."""

import json
import re
from statistics import fmean, stdev

import pytest

from arena import ARENA
from common import metrics, train, write_rows
from jobs import close, run
from reports import Parsed
from triga import UserError, cli
from triga.cluster.placement import Cluster, place
from triga.config import eval_sets, recipes
from triga.results.folder import RunFolder
from triga.results.report import curves
from triga.results.report.runs import by_experiment, read_all

SETS = ["eval.sets.far.env.kwargs.tasks=[far]", "eval.sets.noisy.eval={temperature:1,episodes:6}"]


def test_a_set_gives_what_triga_eval_gives_with_its_keys_and_changes_no_training(tmp_path, capsys):
    plain, lines = train(tmp_path / "plain", *ARENA), train(tmp_path / "run", *ARENA, *SETS)
    assert [{key: line[key] for key in own} for line, own in zip(lines, plain, strict=True)] == plain
    assert "Held-out success on far: " in capsys.readouterr().err
    for name, keys in {"far": ["env.kwargs.tasks=[far]"], "noisy": ["eval.temperature=1", "eval.episodes=6"]}.items():
        assert cli.main(["eval", str(tmp_path / "plain"), *keys]) == 0
        means = json.loads(capsys.readouterr().out)["means"]
        assert (
            means == {key: lines[2][f"eval/{name}/{key}"] for key in means}
            and means["return"] != lines[2]["eval/return"]
        )
    later = Parsed(tmp_path / "plain/report.html").text.partition("Later evaluations")[2]
    assert "env.kwargs.tasks=[far]" in later and "eval.temperature=1 eval.episodes=6" in later

    assert cli.main(["eval", str(tmp_path / "run")]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (
        summary["sets"]["far"]["means"]["return"] == lines[2]["eval/far/return"]
        and "/eval/far/" in summary["sets"]["far"]["file"]
    )
    assert "far: held-out return" in Parsed(tmp_path / "run/report.html").text
    RunFolder(tmp_path / "run").rewind(0)
    assert (tmp_path / "run/superseded/1/eval/far/step_2.json").exists() and (
        tmp_path / "run/eval/far/step_0.json"
    ).exists()


def test_a_text_set_has_its_own_data_and_fine_tuning_has_a_held_out_loss(text, tmp_path):
    write_rows(tmp_path / "other.jsonl", [{"question": "other", "answer": 1}])
    lines = train(
        tmp_path / "run", text, "algorithm=sft", "optim.lr=0.01", f"eval.sets.other.data.eval={tmp_path}/other.jsonl"
    )
    assert json.loads((tmp_path / "run/eval/other/step_2.json").read_text())["episodes"][0]["task"] == "other.jsonl:1"
    assert (
        lines[0]["eval/loss"] == pytest.approx(lines[1]["loss/policy"], rel=0.2)
        and lines[2]["eval/loss"] < lines[0]["eval/loss"]
    )


def test_a_set_whose_frames_are_the_other_way_up_is_turned(tmp_path):
    seeing = ["policy=smallvla", "env.pixels=true", "env.kwargs.cameras=1", "optim.lr=0.01"]
    last = train(
        tmp_path,
        *ARENA,
        *seeing,
        "eval.sets.turned.env.kwargs.upside_down=true",
        "eval.sets.blind.env.blank_images=true",
    )[-1]
    assert last["eval/turned/return"] == last["eval/return"] != last["eval/blind/return"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("eval.sets.a.optim.lr=1", "eval.sets.a: optim.lr cannot be set here"),
        ("eval.sets.a.env.max_step=1", r"eval.sets.a: env.max_step is not a key. Did you mean env.max_steps"),
        ("eval.sets.a.env.max_steps=0", "eval.sets.a: env.max_steps=0 must be at least 1"),
        ("eval.sets.a.env=metawold", "eval.sets.a: env=metawold is not a choice. Did you mean metaworld"),
        ("eval.sets.a.env=maniskill", "eval.sets.a: env.id"),
        ("eval.sets.a.data.eval=x", "eval.sets.a: data.eval is not a key"),
        ("eval.sets.a.eval.samples=2", "eval.sets.a: eval.samples=2 needs attempts that differ"),
        ("eval.sets.a=3", "eval.sets.a: a set holds settings"),
        ("eval.sets.train.env.max_steps=3", "eval.sets.train: give it a name"),
        (
            "eval.sets.a.env.kwargs.dimensions=3",
            r"eval.sets.a: the policy reads a `state` of \[2\], but near gives \[3\]",
        ),
        ("eval.sets.a.env.chunk=2", r"eval.sets.a: the policy gives chunks of \[1, 2\]"),
    ],
)
def test_a_mistake_in_a_set_is_named_before_any_step(setting, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", *ARENA, setting)
    assert not (tmp_path / "run").exists()


def test_a_set_cannot_take_the_name_of_a_task(tmp_path):
    with pytest.raises(UserError, match=r"eval.sets.far: a task or a data source has that name"):
        train(tmp_path / "run", *ARENA, "env.kwargs.tasks=[near,far]", "eval.sets.far.eval.episodes=2")


def test_fine_tuning_can_name_a_simulator_which_then_gets_a_gpu_to_render_on():
    fine_tuning = ["libero_sft_pi0", ["policy.path=owner/model"]]
    assert not place(recipes.load(*fine_tuning), Cluster(1, 2)).by_role["env"][0].gpus
    fine_tuning[1] += [
        "eval.sets.goal.env=libero",
        "eval.sets.goal.env.id=libero_goal",
        "eval.sets.goal.env.max_steps=9",
    ]
    config = recipes.load(*fine_tuning)
    env = eval_sets.configs(config)["goal"].env
    assert (env.name, env.id, env.chunk, env.max_steps, env.num_envs) == ("libero", "libero_goal", 50, 9, 8)
    assert place(config, Cluster(1, 2)).by_role["env"][0].gpus


def test_a_sweeps_report_draws_the_mean_and_the_range_over_seeds(robot, tmp_path, capsys):
    sweep = ["train", "-m", str(robot), "optim.lr=0.01,0.1", "run.seed=0,1,2", f"run.dir={tmp_path}"]
    assert cli.main(sweep) == 0 and (tmp_path / "report.html").exists()
    slow, fast = by_experiment(read_all([str(tmp_path)]))
    assert [[run.name for run in seeds] for seeds in (slow, fast)] == [["0", "1", "2"], ["3", "4", "5"]]
    returns = [metrics(tmp_path / name)[2]["eval/return"] for name in "345"]
    assert curves.points(fast, "eval/return")[-1] == pytest.approx((2, fmean(returns), min(returns), max(returns)))
    capsys.readouterr()
    assert cli.main(["report", str(tmp_path)]) == 0 and capsys.readouterr().out == f"{tmp_path}/report.html\n"
    text = Parsed(tmp_path / "report.html").text
    assert f"Return at step 2: {fmean(returns):.4g} ± {stdev(returns):.4g}" in text and "By environment steps" in text
    assert re.search(r"Settings that differ\s+Key■ 0, 1, 2■ 3, 4, 5\s+optim.lr0.010.1\s+Curves", text)


@pytest.mark.long
def test_sets_branches_and_target_kl_on_two_ranks_give_what_one_process_does(robot, tmp_path):
    train(tmp_path / "source", robot)
    settings = [robot, f"run.init_from={tmp_path / 'source'}", "optim.eps=1e-4", "eval.sets.own.env.timeout_s=9"]
    for name, own in {
        "ppo": ["optim.epochs=6", "optim.lr=0.03", "algorithm.target_kl=1e-4"],
        "sft": ["algorithm=sft"],
    }.items():
        expected = train(tmp_path / f"{name}_one", *settings, *own)
        run(tmp_path / name, *settings, *own, "placement.trainer=cpu:2", "placement.engine=cpu:2")
        assert metrics(tmp_path / name) == close(expected) and expected[2]["updates"] < 6


def test_a_set_keeps_what_was_typed_beside_smoke():
    sets = ["eval.sets.same.env.id=PickCube-v1", "eval.sets.other.env=metaworld", "eval.sets.other.env.id=reach"]
    derived = eval_sets.configs(recipes.load("maniskill_ppo_mlp", ["smoke=true", "env.max_steps=100", *sets]))
    assert derived["same"].env.max_steps == 100
    assert derived["other"].env.max_steps < 100
