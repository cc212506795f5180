"""`run.init_from`, `run.keep_best` and `--step`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from arena import ARENA
from common import ROOT, same, train, weights
from triga import UserError, cli
from triga.config import recipes
from triga.results import exports
from triga.results.folder import RunFolder
from triga.workers import transfer
from triga_envs import Spec
from vlas import L1

ONLY_THE_START = ["run.steps=0", "run.seed=5"]


def without_critic(tensors):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("value_head.")}


def test_a_run_a_checkpoint_and_an_export_each_give_their_weights_and_statistics(robot, tmp_path, caplog):
    source = tmp_path / "source"
    train(source, robot)
    assert cli.main(["export", str(source), "--to", str(tmp_path / "export")]) == 0
    shutil.copytree(source / "checkpoints/step_1", tmp_path / "alone")
    starts = {source: 2, source / "checkpoints/step_1": 1, tmp_path / "alone": 1, tmp_path / "export": 2}
    for number, (start, step) in enumerate(starts.items()):
        train(tmp_path / str(number), robot, f"run.init_from={start}", *ONLY_THE_START)
        kept = without_critic if start.name == "export" else dict
        assert same(kept(weights(tmp_path / str(number), 0)), kept(weights(source, step)))
    assert weights(source, 2)["standardize.count"] > 0 and not caplog.records


@pytest.mark.slow
def test_a_branch_takes_another_algorithm_and_outlives_its_source(robot, tmp_path, capsys):
    train(tmp_path / "source", robot, "policy.width=8", "algorithm=sft")
    settings = [f"run.init_from={tmp_path / 'source'}", "algorithm.kl_coef=0.1", "optim.lr=0.01", "run.eval_every=1"]
    unbroken = train(tmp_path / "unbroken", robot, *settings, "run.steps=4")
    assert "this run takes policy.width=8." in capsys.readouterr().err
    assert unbroken[1]["loss/kl"] == pytest.approx(0, abs=1e-7) and unbroken[4]["loss/kl"] > 1e-5
    train(tmp_path / "branch", robot, *settings)
    shutil.rmtree(tmp_path / "source")
    train(tmp_path / "branch", robot, *settings, "run.steps=3")
    moved = (tmp_path / "branch").rename(tmp_path / "moved")
    assert train(moved, moved / "config.yaml", "run.steps=4") == unbroken
    assert cli.main(["eval", str(moved)]) == cli.main(["export", str(moved), "--to", str(tmp_path / "export")]) == 0
    with pytest.raises(UserError, match=r"different run.*\n.*run.init_from"):
        train(moved, robot, f"run.init_from={tmp_path / 'unbroken'}", "run.steps=5")


def test_layers_that_do_not_fit_a_new_robot_start_afresh_with_a_warning(tmp_path, caplog):
    train(tmp_path / "flat", *ARENA)
    three = [*ARENA, "env.kwargs.dimensions=3", *ONLY_THE_START]
    train(tmp_path / "fresh", *three)
    train(tmp_path / "solid", *three, f"run.init_from={tmp_path / 'flat'}")
    flat, fresh, solid = weights(tmp_path / "flat", 2), weights(tmp_path / "fresh", 0), weights(tmp_path / "solid", 0)
    assert all(torch.equal(solid[name], (flat if name.startswith("actor.2.") else fresh)[name]) for name in solid)
    assert "start afresh: actor.0, actor.4, log_std, standardize." in caplog.text and "the critic of" in caplog.text


def test_another_width_is_refused(robot, tmp_path):
    train(tmp_path / "source", robot, "policy.width=8")
    with pytest.raises(UserError, match=r"the weights to start from were trained with policy.width=8"):
        train(tmp_path / "run", robot, f"run.init_from={tmp_path / 'source'}", "policy.width=4")


def test_another_controller_or_task_code_is_noticed_in_an_exports_outline(robot):
    def outline(controller, task):
        names = {"state_names": ("state_0", f"task_is_{task}"), "about": {"controller": controller}}
        return Spec([task], range(1), range(0), 0, {"state": (2,)}, (8,), **names)

    stored = exports.spec_from_json(json.loads(json.dumps(exports.spec_to_json(outline("pd_joint_pos", "Push")))))
    config = recipes.load(str(robot))
    transfer.check(stored, outline("pd_joint_pos", "Push"), config)
    with pytest.raises(UserError, match=r"Set env\.kwargs\.control_mode=pd_joint_pos\."):
        transfer.check(stored, outline("pd_joint_delta_pos", "Push"), config)
    with pytest.raises(UserError, match="number 1 of the state was task_is_Push in training, and is task_is_Pull"):
        transfer.check(stored, outline("pd_joint_pos", "Pull"), config)


def test_a_branchs_adapter_names_its_base_by_a_path_that_holds_from_any_folder(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(Path("first"), text, "run.steps=1", "run.eval_every=0")
    train(Path("branch"), text, "run.init_from=first", "policy.lora_rank=2", "run.steps=1", "run.eval_every=0")
    assert cli.main(["export", "branch", "--to", "adapter", "--adapter"]) == 0
    base = json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == str(tmp_path.resolve() / "branch/init_from")


def test_another_log_std_replaces_the_learned_one(robot, tmp_path):
    train(tmp_path / "source", robot)
    train(tmp_path / "run", robot, f"run.init_from={tmp_path / 'source'}", "policy.log_std=-2", *ONLY_THE_START)
    assert weights(tmp_path / "run", 0)["log_std"].tolist() == [-2, -2]


def test_your_own_policy_keeps_its_frozen_weights_and_runs_only_the_code_that_is_named(tmp_path):
    (tmp_path / "mine.py").write_text((ROOT / "examples/own_policy.py").read_text())
    name = "".join(line[6:].partition("(")[0] for line in (tmp_path / "mine.py").open() if line.startswith("class "))
    before = train(tmp_path / "source", *ARENA, "policy=own", f"policy.id={tmp_path}/mine.py:{name}")
    (tmp_path / "mine.py").write_text("raise SystemExit('this must not run')")
    own = ["policy=own", f"policy.id={ROOT}/examples/own_policy.py:{name}", f"run.init_from={tmp_path / 'source'}"]
    assert train(tmp_path / "run", *ARENA, *own, *ONLY_THE_START)[0]["eval/return"] == before[-1]["eval/return"]


def test_a_language_model_goes_on_from_lora_to_all_its_weights_with_its_critic(text, tmp_path):
    ppo = ["algorithm=ppo", "algorithm.credit=token", "optim.lr=0.03"]
    before = train(tmp_path / "source", text, *ppo, "policy.lora_rank=2")
    after = train(tmp_path / "run", text, *ppo, f"run.init_from={tmp_path / 'source'}", *ONLY_THE_START)
    assert after[0]["eval/return"] == before[-1]["eval/return"] != before[0]["eval/return"]
    source, started = weights(tmp_path / "source", 2), weights(tmp_path / "run", 0)
    critic = source.keys() - without_critic(source).keys()
    assert critic and all(torch.equal(source[name], started[name]) for name in critic)
    assert not any("lora" in name for name in started)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "source_only"), [("pi0", "policy.freeze=nothing"), ("openvla_oft", "policy.lora_rank=2")]
)
def test_a_vla_goes_on_from_fine_tuning_with_its_conventions(family, source_only, vla, tmp_path):
    shared = ["run.eval_every=1", "eval.episodes=4", "eval.record=0"]
    imitating = ["algorithm=sft", "policy.statistics=unit", "policy.crop=0.8", "optim.lr=0.01", source_only]
    before = train(tmp_path / "source", vla(family), *shared, *imitating)
    after = train(tmp_path / "run", vla(family), *shared, f"run.init_from={tmp_path / 'source'}")
    assert after[0]["eval/return"] == pytest.approx(before[1]["eval/return"], abs=1e-4)
    assert before[1]["eval/return"] != pytest.approx(before[0]["eval/return"], abs=1e-3) and after[1]["grad_norm"] > 0
    assert "crop: 0.8" in (tmp_path / "run/config.yaml").read_text()


def test_a_vlas_heads_start_afresh_on_a_new_robot(vla, tmp_path, caplog):
    imitating = ["algorithm=sft", "policy.statistics=unit", "policy.lora_rank=2"]
    train(tmp_path / "source", vla("openvla_oft"), *L1, *imitating)
    arena = ["env=gymnasium", ARENA[1], "env.pixels=true", "env.kwargs.cameras=2", "env.processes=1"]
    arena.append(f"run.init_from={tmp_path / 'source'}")
    with pytest.raises(UserError, match=r"for 7 numbers of action.*set policy.statistics to fit"):
        train(tmp_path / "run", vla("openvla_oft"), *arena)
    assert train(tmp_path / "run", vla("openvla_oft"), *arena, *imitating)[0]["grad_norm"] > 0
    assert "start afresh: action_head, proprio_projector." in caplog.text
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0


def test_a_source_that_cannot_be_started_from_is_refused_and_nothing_is_written(robot, text, tmp_path):
    source = tmp_path / "source"
    train(source, robot)
    for recipe, settings, message in [
        (robot, [f"run.init_from={tmp_path}"], "nor an export. Name one of the runs in it, such as .*source"),
        (robot, [f"run.init_from={source}/checkpoints/step_9"], "no checkpoint of step 9. It has: 1, 2"),
        (text, [f"run.init_from={source}"], "is of policy=mlp, and this run has policy=causal_lm"),
        (robot, [f"run.init_from={source}", f"policy.weights={source}"], "both say which weights"),
    ]:
        with pytest.raises(UserError, match=message):
            train(tmp_path / "run", recipe, *settings)
    assert not (tmp_path / "run").exists()


def test_the_best_checkpoint_is_kept_across_a_resume_and_can_be_named(robot, tmp_path, capsys, caplog):
    settings = ["optim.lr=0.3", "run.eval_every=1", "run.keep_checkpoints=1", "run.save_every=0"]
    train(tmp_path / "run", robot, *settings, "run.keep_best=true", "run.steps=6")
    lines = train(tmp_path / "run", robot, *settings, "run.keep_best=true", "run.steps=9")
    best = max(lines, key=lambda line: (line["eval/success"], line["eval/return"]))
    assert best["step"] < 9 and RunFolder(tmp_path / "run").saved_steps() == [best["step"], 9]
    for step, line in (("best", best), (str(best["step"]), best), ("9", lines[9])):
        assert cli.main(["eval", str(tmp_path / "run"), "--step", step]) == 0
        assert json.loads(capsys.readouterr().out)["means"]["return"] == line["eval/return"]
    assert cli.main(["export", str(tmp_path / "run"), "--step", "best", "--to", str(tmp_path / "export")]) == 0
    assert json.loads((tmp_path / "export/triga.json").read_text())["step"] == best["step"]
    branch = train(tmp_path / "branch", robot, f"run.init_from={tmp_path}/run/checkpoints/best", *ONLY_THE_START)
    assert branch[0]["eval/return"] == best["eval/return"]

    train(tmp_path / "plain", robot, *settings, "run.steps=9")
    assert cli.main(["eval", str(tmp_path / "plain"), "--step", "best"]) == 0
    assert f"Step {best['step']} was better, and run.keep_best=true" in capsys.readouterr().err
    assert (
        cli.main(["eval", str(tmp_path / "plain"), "--step", "last"])
        == cli.main(["eval", str(robot), "--step", "1"])
        == 2
    )
