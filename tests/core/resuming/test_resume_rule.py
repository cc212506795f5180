"""A run goes on under any setting except another task, model or algorithm, and from wherever its folder is."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from common import ROOT, metrics, same, train, weights, write_rows
from triga import UserError, cli
from triga.cli import commands
from triga.config import recipes
from triga.results import fingerprints, resume
from triga.results.choices import RunChoices
from triga.results.folder import RunFolder


def changes(folder):
    return [tuple(change.values()) for change in RunFolder(Path(folder)).identity()["changes"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "optim.lr=0.0001",
        "trainer.precision=float16",
        "env.num_envs=5",
        "env.num_envs=1",
        "eval.episodes=3",
        "rollout.horizon=null",
        "algorithm.kl_coef=0.1",
        "run.seed=1",
    ],
)
def test_a_change_is_accepted_with_one_line_and_recorded_with_its_step(setting, robot, tmp_path, capsys):
    start, (key, value) = ["rollout.horizon=4", "warmup.episodes=2"], setting.split("=")
    before = train(tmp_path, robot, *start)
    capsys.readouterr()
    lines = train(tmp_path, robot, *start, "run.steps=4", setting)
    assert lines[:3] == before and lines[-1]["grad_norm"] > 0 and not same(weights(tmp_path, 2), weights(tmp_path, 4))
    (said,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Changed after step 2: ")]
    recorded = {name: (step, json.dumps(after).strip('"')) for step, name, _, after in changes(tmp_path)}
    assert key in said and recorded == {key: (2, value), "run.steps": (2, "4")}
    assert f"<td>2<td>{key}<td>" in (tmp_path / "report.html").read_text()
    assert key != "optim.lr" or lines[-1]["lr"] == 1e-4


def test_another_number_of_environments_repeats_no_episode(robot, tmp_path):
    def numbers(step):
        return load_file(tmp_path / f"checkpoints/step_{step}/episodes.safetensors")["slots/number"].tolist()

    train(tmp_path, robot, "rollout.horizon=4")
    train(tmp_path, robot, "rollout.horizon=2", "run.steps=3", "env.num_envs=5")
    assert min(numbers(3)) > max(numbers(2)) and [number % 5 for number in numbers(3)] == list(range(5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm=grpo", "algorithm.name: ppo then, grpo now"),
        ("policy.width=8", "policy.width: 16 then, 8 now"),
        ("env.chunk=3", "do not fit(?s:.*)env.chunk: 2 then, 3 now"),
    ],
)
def test_another_algorithm_or_a_checkpoint_that_does_not_fit_is_refused_and_nothing_changes(
    setting, message, robot, tmp_path
):
    train(tmp_path, robot)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=f"a different run(?s:.*){message}"):
        train(tmp_path, robot, "run.steps=3", setting)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_an_edit_of_the_runs_own_config_is_a_change_like_any_other(robot, tmp_path):
    train(tmp_path, robot)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("  lr: 0.001", "  lr: 0.002"))
    commands.train(str(config), ["run.steps=3"])
    assert (2, "optim.lr", 0.001, 0.002) in changes(tmp_path)
    config.write_text(config.read_text().replace("width: 16", "width: 4"))
    with pytest.raises(UserError, match=r"policy\.width: 16 then, 4 now"):
        commands.train(str(config), ["run.steps=4"])


@pytest.fixture
def project(tiny_model, tmp_path, monkeypatch):
    """A folder with a model, data, a reward and a LoRA run at step 2, all named by relative paths."""
    folder = tmp_path / "project"
    shutil.copytree(tiny_model, folder / "model")
    shutil.copy(ROOT / "examples/reasoning/own_reward.py", folder / "reward.py")
    for name in ("train", "other"):
        write_rows(folder / f"{name}.jsonl", [{"question": f"{name} {'+1' * n}", "answer": n} for n in range(5)])
    (folder / "recipe.yaml").write_text("""
        defaults: [text, policy: causal_lm, env: problems, algorithm: grpo, _self_]
        policy: {path: model, lora_rank: 2}
        data: {train: [train.jsonl], eval: other.jsonl}
        reward: {function: "reward.py:reward", processes: 0}
        rollout: {groups: 2, group_size: 4, max_new_tokens: 6}
        optim: {lr: 1e-3}
        run: {dir: runs/a, steps: 2, keep_checkpoints: 1}
    """)
    monkeypatch.chdir(folder)
    commands.train("recipe.yaml", [])
    return folder


def test_a_copy_trains_apart_from_its_original(project):
    before = {path: path.read_bytes() for path in Path("runs/a").rglob("*") if path.is_file()}
    shutil.copytree("runs/a", project.parent / "copy")
    commands.train("../copy/config.yaml", ["run.steps=3"])
    assert {path: path.read_bytes() for path in Path("runs/a").rglob("*") if path.is_file()} == before
    copy, original = RunFolder(Path("../copy")), RunFolder(Path("runs/a"))
    assert copy.latest() == 3 and copy.identity()["id"] != original.identity()["id"]


@pytest.mark.slow
def test_a_run_goes_on_from_inside_after_a_move_and_from_anywhere(project, tmp_path, monkeypatch):
    commands.train("recipe.yaml", ["run.steps=5", f"run.dir={tmp_path / 'unbroken'}"])
    identity = RunFolder(Path("runs/a")).identity()["id"]
    monkeypatch.chdir("runs/a")
    commands.train("config.yaml", ["run.steps=3"])
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    commands.train("recipe.yaml", ["run.steps=4"])
    monkeypatch.chdir(tmp_path)
    run = (tmp_path / "moved").rename(tmp_path / "again") / "runs/a"
    commands.train(str(run / "config.yaml"), ["run.steps=5"])
    assert same(weights(run, 5), weights(tmp_path / "unbroken", 5)) and RunFolder(run).identity()["id"] == identity
    monkeypatch.chdir(run)
    assert cli.main(["eval", "."]) == cli.main(["report", "."]) == cli.main(["export", ".", "--to", "export"]) == 0
    assert [line["step"] for line in metrics(run)] == list(range(6)) and not (run / "runs").exists()


def test_files_may_move_but_other_data_is_another_task(project):
    Path("model").rename("base")
    shutil.copy("train.jsonl", "same.jsonl")
    commands.train("recipe.yaml", ["run.steps=3", "policy.path=base", "data.train=[same.jsonl]"])
    assert (2, "policy.path", "model", "base") in changes("runs/a")
    with pytest.raises(UserError, match=r"another task(?s:.*)data\.train"):
        commands.train("recipe.yaml", ["run.steps=4", "policy.path=base", "data.train=[other.jsonl]"])


@pytest.mark.slow
def test_changed_base_weights_are_refused_by_resume_export_and_eval(project, capsys):
    tensors = {name: tensor.clone() for name, tensor in load_file("model/model.safetensors").items()}
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    for command in ("train recipe.yaml run.steps=3", "export runs/a --to export", "eval runs/a"):
        assert cli.main(command.split()) == 2 and "are not those that runs/a was trained" in capsys.readouterr().err
    assert not Path("export").exists()


@pytest.mark.slow
def test_a_changed_config_of_the_base_model_is_noticed(project, capsys):
    Path("model/config.json").write_text(Path("model/config.json").read_text().replace('"silu"', '"relu"'))
    assert cli.main(["export", "runs/a", "--to", "export"]) == 2
    assert "policy.path's config and tokenizer: model has changed" in capsys.readouterr().err
    commands.train("recipe.yaml", ["run.steps=3"])
    assert changes("runs/a")[-1][:2] == (2, "contents of policy.path's config and tokenizer")


def test_a_file_of_the_same_name_in_the_current_folder_does_not_replace_the_runs_own(project, tmp_path, monkeypatch):
    (tmp_path / "reward.py").write_text("raise SystemExit('this is another project')")
    monkeypatch.chdir(tmp_path)
    commands.train("project/runs/a/config.yaml", ["run.steps=3"])
    assert not any("contents" in change[1] for change in changes("project/runs/a"))


def test_a_changed_reward_or_data_file_is_noticed(project, capsys):
    Path("reward.py").write_text(Path("reward.py").read_text() + "# mended\n")
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace("+1+1+1+1", "+4"))
    assert cli.main(["export", "runs/a", "--to", "export"]) == 0
    assert cli.main(["eval", "runs/a"]) == 2
    assert "has changed since the run was trained" in capsys.readouterr().err
    assert cli.main(["eval", "runs/a", "run.allow=[edited_files]"]) == 0
    commands.train("recipe.yaml", ["run.steps=3"])
    assert [change[:2] for change in changes("runs/a")] == [
        (2, "run.steps"),
        (2, "contents of data.train[0]"),
        (2, "contents of reward.function[0]"),
    ]


def test_the_fingerprint_of_a_large_file_sees_a_changed_tensor_and_not_a_move(tmp_path):
    with (file := tmp_path / "model.safetensors").open("wb") as opened:
        opened.truncate(2**30)
    before = fingerprints.of_weights(str(tmp_path))
    with file.open("r+b") as opened:
        opened.seek(2**29 + 12345)
        opened.write(b"\1" * 2**20)
    after = fingerprints.of_weights(str(tmp_path))
    (tmp_path / "moved").mkdir()
    file.rename(tmp_path / "moved" / file.name)
    assert before != after == fingerprints.of_weights(str(tmp_path / "moved"))


def test_a_model_from_the_hub_has_the_fingerprint_of_its_cached_copy():
    assert fingerprints.of_weights("HuggingFaceTB/SmolLM2-135M-Instruct") and not fingerprints.of_weights("no/such")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "newer", "kept"),
    [
        ("maniskill_ppo_openvla", ["reward", "shader"], {"reward": "task", "shader": None}),
        ("behavior_ppo_openvla_oft", ["image_size", "wrist_image_size"], {"image_size": 224, "wrist_image_size": None}),
        ("gymnasium_ppo_mlp", ["cameras"], {"cameras": "in_order"}),
    ],
)
def test_a_run_begun_in_format_1_keeps_its_behaviour_under_a_corrected_recipe(recipe, newer, kept, tmp_path):
    where, folder = f"run.dir={tmp_path}", RunFolder(tmp_path)
    lines = recipes.dump(recipes.load(recipe)).splitlines(keepends=True)
    folder.config_file.write_text("".join(line for line in lines if line.partition(":")[0].strip() not in newer))
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "id": "0", "cwd": "/"}))
    folder.log({"step": 0})
    for _ in range(2):  # before its first resume under this release, and after
        for config in (
            resume.load(recipe, [where], Path()),
            resume.load(str(folder.config_file), [], Path()),
            resume.open_run(folder, []),
        ):
            assert {key: getattr(config.env, key) for key in kept} == kept and not resume.check(config, folder)
        resume.begin(config, folder, recipe, [], RunChoices(config.run.steps))
        folder.log({"step": 0})
    offered = getattr(recipes.load(recipe).env, newer[0])
    (change,) = resume.check(resume.load(recipe, [where, f"env.{newer[0]}={offered}"], Path()), folder)
    assert change == (f"env.{newer[0]}", kept[newer[0]], offered)
