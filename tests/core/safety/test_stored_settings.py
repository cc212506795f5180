"""A resume goes on from the run's own settings, with only what is typed changed."""

import shutil

import pytest

import forked
from common import ROOT, contents, metrics, same, train, triga, weights
from forked import FAULTY
from triga import UserError
from triga.config import recipes
from triga.results import resume
from triga.results.folder import RunFolder


@pytest.mark.parametrize(
    "first",
    [
        ["run.keep_checkpoints=100", "run.save_every=1", "optim.lr=0.01"],
        ["algorithm=grpo", "policy.width=8", "run.seed=3", "smoke=true", "rollout.groups=3"],
    ],
)
def test_what_is_not_typed_again_stays_as_it_was(first, robot, tmp_path):
    train(tmp_path / "unbroken", robot, *first, "run.steps=11")
    train(tmp_path / "run", robot, *first, "run.steps=2")
    train(tmp_path / "run", robot, "run.steps=11", *(["smoke=true"] if "smoke=true" in first else []))
    assert RunFolder(tmp_path / "run").saved_steps() == RunFolder(tmp_path / "unbroken").saved_steps()
    assert same(weights(tmp_path / "run", 11), weights(tmp_path / "unbroken", 11))
    assert [change["key"] for change in RunFolder(tmp_path / "run").identity()["changes"]] == ["run.steps"]


def test_a_resume_needs_none_of_the_keys_that_its_recipe_lacks(text, tiny_model, tmp_path):
    needed = [f"policy.path={tiny_model}", f"data.train={text.parent}", "smoke=true", "run.eval_every=0"]
    train(tmp_path, "math_grpo", *needed)
    assert train(tmp_path, "math_grpo", "smoke=true", "run.steps=3")[-1]["step"] == 3


@pytest.mark.parametrize(
    ("first", "then"), [(["smoke=true"], []), (["smoke=true"], ["smoke=false"]), ([], ["smoke=true"])]
)
def test_a_smoke_run_and_a_real_one_never_share_a_folder(first, then, robot, tmp_path):
    train(tmp_path, robot, *first)
    with pytest.raises(UserError, match="a run keeps its sizes"):
        train(tmp_path, robot, *then, "run.steps=3")


def test_an_edit_of_an_earlier_releases_recipe_is_not_passed_over(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format_2/robot/run", tmp_path / "run")
    recipe = tmp_path / "mine.yaml"
    recipe.write_text((run / "config.yaml").read_text().replace("  lr: 0.001", "  lr: 0.00001"))
    with pytest.raises(UserError, match=r"optim\.lr: 0\.001 then, 1e-05 now"):
        train(run, recipe, "run.steps=3")


def test_what_a_migration_allows_a_run_is_allowed_to_no_other(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format_2/robot/run", tmp_path / "run")
    for steps in (3, 4):
        assert "stateful_wrappers" in resume.stored_config(RunFolder(run)).run.allow
        assert resume.stored_config(RunFolder(run), ["env.id=CartPole-v1"]).run.allow == []
        assert resume.load(str(run / "config.yaml"), [f"run.dir={tmp_path}/new"], tmp_path).run.allow == []
        train(run, run / "config.yaml", f"run.steps={steps}")
    assert "run.allow" not in {change["key"] for change in RunFolder(run).identity()["changes"]}


def test_an_edit_of_the_recipe_is_neither_applied_nor_passed_over(robot, tmp_path):
    recipe, run = tmp_path / "mine.yaml", tmp_path / "run"
    recipe.write_text(robot.read_text())
    train(run, recipe)
    recipe.write_text(robot.read_text().replace("lr: 1e-3", "lr: 1e-2"))
    with pytest.raises(UserError, match=r"optim\.lr: 0\.001 then, 0\.01 now"):
        train(run, recipe, "run.steps=3")
    assert train(run, recipe, "run.steps=3", "optim.lr=1e-2")[-1]["lr"] == 0.01
    assert train(run, recipe, "run.steps=4")[-1]["lr"] == 0.01


@pytest.mark.parametrize("changes", [["run.seed=1", "optim.lr=0.1"], ["rollout.groups=3"]])
def test_a_finished_run_refuses_changes_that_would_train_nothing(changes, robot, tmp_path):
    train(tmp_path, robot)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="has finished"):
        train(tmp_path, robot, *changes)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("schedule", [["optim.decay=linear"], ["optim.decay=cosine", "optim.warmup_fraction=0.5"]])
def test_more_steps_do_not_raise_a_rate_that_has_decayed(schedule, robot, tmp_path):
    train(tmp_path, robot, *schedule, "run.steps=4", "run.eval_every=0")
    train(tmp_path, robot, "run.steps=6")
    rates = [line["lr"] for line in train(tmp_path, robot, "run.steps=12")]
    assert rates[4:] == pytest.approx([1e-4] * 8)
    assert rates[3] > rates[4]


def test_a_decay_that_begins_on_resume_spans_the_new_length(robot, tmp_path):
    train(tmp_path, robot)
    assert train(tmp_path, robot, "run.steps=4", "optim.decay=linear")[-2]["lr"] == pytest.approx(5.5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("call", [12, 13])
def test_an_error_between_updates_leaves_only_whole_steps(call, robot, tmp_path):
    settings = ["train", robot, f"algorithm.loss={FAULTY}:loss", "optim.epochs=3", "run.steps=4", "run.save_every=2"]
    fault = {"FAULTS": f'{{"{call}": "raise"}}', "FAULTS_IN": "loss"}
    status, output = forked.run(*settings, f"run.dir={tmp_path / 'run'}", env=fault)
    assert status == 1
    assert "the weights hold a part of step 4" in output
    assert RunFolder(tmp_path / "run").saved_steps() == [2]
    for name in ("run", "unbroken"):
        assert forked.run(*settings, f"run.dir={tmp_path / name}")[0] == 0
    assert same(weights(tmp_path / "run", 4), weights(tmp_path / "unbroken", 4))
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")


def test_the_stored_settings_are_not_those_that_a_run_chose(robot, tmp_path):
    train(tmp_path, robot, "placement=auto")
    assert resume.stored_config(RunFolder(tmp_path)).placement.name == "auto"
    assert RunFolder(tmp_path).identity()["choices"]["placement"]["name"] != "auto"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("empty", ["log:", "eval:\n  # episodes: 4"])
def test_a_recipe_reads_alike_however_it_was_saved(encoding, empty, tmp_path):
    (tmp_path / "r.yaml").write_text(f"defaults: [gymnasium_ppo_mlp]  # é\n{empty}\n", encoding, newline="\r\n")
    assert recipes.load(str(tmp_path / "r.yaml")) == recipes.load("gymnasium_ppo_mlp")


def test_a_recipe_in_another_encoding_is_told_to_be_utf_8(tmp_path):
    (tmp_path / "r.yaml").write_text("defaults: [gymnasium_ppo_mlp]  # é\n", "cp1252")
    with pytest.raises(UserError, match="Save it as UTF-8"):
        recipes.load(str(tmp_path / "r.yaml"))


@pytest.mark.parametrize("size", ["env.num_envs=10000000", "eval.episodes=1000000000", "rollout.groups=1000000000"])
def test_an_absurd_size_is_refused_at_once(size):
    with pytest.raises(UserError, match=f"{size.partition('=')[0]}.*must be"):
        recipes.load("gymnasium_ppo_mlp", [size])


@pytest.mark.slow
def test_a_policy_too_large_for_memory_gets_one_message(tmp_path):
    settings = ["policy.width=1000000", "env.processes=1", "run.allow=[too_large]"]
    ended = triga("train", "gymnasium_ppo_mlp", *settings, f"run.dir={tmp_path}")
    assert ended.returncode == 2
    assert "needs more memory" in ended.stderr
    assert "Traceback" not in ended.stderr
