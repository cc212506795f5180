"""The metrics that say why a run fails, and the episodes that are kept to look at."""

import json
from dataclasses import replace

import imageio_ffmpeg
import numpy as np
import pytest
import torch

from arena import ARENA
from common import same, train, weights, write_rows
from ranks import build, collect
from triga.config import recipes
from triga.runner.outcomes import ActionSums
from triga_reasoning.data.config import short_names


def test_approx_kl_is_the_k3_estimate_and_target_kl_ends_the_updates(robot, tmp_path):
    settings = ["algorithm.ratio=action", "optim.lr=0.03"]
    config = recipes.load(str(robot), settings)
    spec, batch = collect(config)
    trainer = build(config, spec)
    assert trainer.train_step(batch, 1).metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
    moved = trainer.score(trainer.loader(batch)).logprob - batch.tokens.logprob
    log_ratios = moved.view(-1, 2).sum(1).double()
    expected = float((log_ratios.exp() - 1 - log_ratios).mean())
    assert expected > 1e-3 and trainer.train_step(batch, 2).metrics["approx_kl"] == pytest.approx(expected, rel=1e-3)

    settings += ["run.steps=1", "run.eval_every=0"]
    (whole,) = train(tmp_path / "whole", robot, *settings, "optim.epochs=6", "algorithm.target_kl=100")
    (cut,) = train(tmp_path / "cut", robot, *settings, "optim.epochs=6", "algorithm.target_kl=1e-4")
    train(tmp_path / "two", robot, *settings, "optim.epochs=2")
    assert (whole["updates"], cut["updates"]) == (6, 2)
    assert same(weights(tmp_path / "cut", 1), weights(tmp_path / "two", 1))


def test_the_critics_statistics_are_those_of_its_targets(robot):
    config = recipes.load(str(robot), ["algorithm.gamma=0", "env.chunk=1"])  # So each return is that step's reward.
    spec, batch = collect(config)
    rewards = batch.actions.reward
    half_right = replace(batch, tokens=replace(batch.tokens, value=(rewards / 2 + 3).repeat_interleave(2)))
    metrics = build(config, spec).train_step(half_right, 1).metrics
    mean, std = float(rewards.mean()), float(rewards.std(correction=0))
    expected = {"return/mean": mean, "return/std": std, "value/mean": mean / 2 + 3, "value/std": std / 2}
    expected |= {"advantage/mean": mean / 2 - 3, "advantage/std": std / 2, "explained_variance": 0.75}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_the_actions_spread_and_saturation_count_only_actions_that_ran(robot):
    spec, batch = collect(recipes.load(str(robot), ["policy.log_std=0.3"]))
    ran = torch.cat(
        [chunk[:count] for chunk, count in zip(batch.inputs["chunk"], batch.decisions.num_actions, strict=True)]
    )
    assert len(ran) < 2 * len(batch.decisions)
    std = pytest.approx(float(ran.std(0, correction=0).mean()))
    assert ActionSums.of(batch, spec).metrics() == {"action/std": std}
    limited = replace(spec, saturation_limits=((-1, 0.5), (-np.inf, np.inf)))
    beyond = float(((ran[:, 0] <= -1) | (ran[:, 0] >= 0.5)).double().mean())
    assert ActionSums.of(batch, limited).metrics() == {"action/std": std, "action/saturated": pytest.approx(beyond)}


def test_each_task_and_each_number_in_info_has_a_curve_whatever_the_processes(tmp_path):
    tasks = "env.kwargs.tasks=[near,far]"
    first, *_, last = lines = train(tmp_path / "one", *ARENA, tasks)
    assert lines == train(tmp_path / "apart", *ARENA, tasks, "env.processes=2")
    expected = {"info/steps": 2.5, "info/in_near": 7, "info/in_far": 7}
    assert {key: value for key, value in last.items() if key.startswith("info/")} == expected
    assert (
        first["eval/far/return"] < first["eval/return"] < first["eval/near/return"] and first["eval/info/in_far"] == 7
    )
    assert last["reward"] == pytest.approx((last["task/near/reward"] + last["task/far/reward"]) / 2)
    assert 0 < last["action/saturated"] < 0.3 and [line["total_env_steps"] for line in lines[1:]] == [32, 64]
    assert train(tmp_path / "one", *ARENA, tasks, "run.steps=3")[-1]["total_env_steps"] == 96


def test_training_episodes_are_kept_and_videos_can_show_what_the_policy_sees(tmp_path):
    settings = ["env.kwargs.cameras=2", "env.kwargs.upside_down=true", "run.steps=3", "rollout.horizon=6"]
    plain = train(tmp_path / "plain", *ARENA, *settings)
    assert not (tmp_path / "plain/episodes").exists()
    assert train(tmp_path / "kept", *ARENA, *settings, "rollout.record=1") == plain
    kept = sorted(str(path.relative_to(tmp_path / "kept/episodes")) for path in tmp_path.glob("kept/**/*.mp4"))
    assert kept == ["train/step_1/episode_0.mp4", "train/step_2/episode_8.mp4", "train/step_3/episode_12.mp4"]

    seeing = ["policy=smallvla", "env.pixels=true", "env.video=policy", "run.steps=0", "eval.record=1"]
    train(tmp_path / "seeing", *ARENA, *settings, *seeing)
    frames = imageio_ffmpeg.read_frames(str(tmp_path / "seeing/episodes/step_0/episode_0.mp4"))
    width, height = next(frames)["size"]
    picture = np.frombuffer(next(frames), np.uint8).reshape(height, width, 3)[28:-28].astype(int)
    assert picture.shape == (128, 256, 3) and picture[10, 10].min() > 240
    assert np.abs(picture[100, [100, 228]] - [[0, 0, 100], [0, 200, 100]]).max() < 12


def test_text_is_reported_by_file_and_by_data_source_and_can_keep_every_completion(text, tmp_path, capsys):
    for name in ("easy", "hard"):
        (tmp_path / name).mkdir()
        rows = [{"question": f"{name} {n}", "answer": n, "data_source": ["sums", "words"][n % 2]} for n in range(3)]
        write_rows(tmp_path / name / "test.jsonl", rows)
    files = f"[{tmp_path}/easy/test.jsonl,{tmp_path}/hard/test.jsonl]"
    settings = [
        f"data.train={files}",
        f"data.eval={files}",
        "run.allow=[train_on_eval]",
        "eval.record=1",
        "eval.record_all=true",
        "rollout.groups=6",
    ]
    last = train(tmp_path / "run", text, *settings)[-1]
    said = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("run/episodes/step_2/*.json"))]
    rewards = np.array([each["reward"] for each in said])
    assert len(set(rewards)) > 1 and len(said) == 6
    for name, rows in {"easy": [0, 1, 2], "hard": [3, 4, 5], "sums": [0, 2, 3, 5], "words": [1, 4]}.items():
        assert last[f"eval/{name}/return"] == pytest.approx(rewards[rows].mean()) and f"task/{name}/success" in last
    assert "success on hard, from starts that training also sees: 0.0% at step 0" in capsys.readouterr().err
    assert "hard: evaluated success" in (tmp_path / "run/report.html").read_text()
    assert [len(list(folder.iterdir())) for folder in sorted(tmp_path.glob("run/episodes/train/*"))] == [1, 1]


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["data/gsm8k.jsonl", "data/aime.parquet"], ["gsm8k", "aime"]),
        (["/d/easy/test.jsonl", "/d/hard/test.jsonl"], ["easy", "hard"]),
        (["owner/set:algebra", "owner/set:geometry"], ["algebra", "geometry"]),
        (["a.jsonl", "a.csv"], ["a.jsonl", "a.csv"]),
    ],
)
def test_a_source_is_named_by_what_sets_it_apart(sources, names):
    assert short_names(sources) == names
