"""Evaluations: fixed lists, protocols, reports and videos. And the small VLA in each simulator, by config alone."""

import asyncio
import json

import imageio_ffmpeg
import numpy as np
import pytest
import torch

from common import same, train, weights
from triga import builders, seeds
from triga.cli.evaluate import evaluate as evaluate_command
from triga.cluster.placement import Cluster, place
from triga.config import HFEngineConfig, recipes
from triga.device import Compute
from triga.results.intervals import wilson
from triga.rollout.engine import HFEngine
from triga.rollout.schedule import evaluation_episodes
from triga_embodied.config import MLPConfig
from triga_embodied.policies.mlp import MLP
from triga_envs import Spec
from triga_envs.host.video import Video


def evaluate(capsys, target, *overrides):
    evaluate_command(str(target), overrides)
    printed = capsys.readouterr()
    with open(json.loads(printed.out)["file"]) as file:  # noqa: PTH123
        return json.load(file), printed.err


def test_the_list_goes_task_by_task_and_a_shorter_one_is_part_of_it():
    def listed(count):
        episodes = evaluation_episodes(Spec("abcd", range(1), range(1, 4), 0), count)
        return list(zip(*(episodes[name].tolist() for name in ("task", "seed", "key")), strict=True))

    assert [row[:2] for row in listed(7)] == [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (3, 0), (3, 1)]
    assert set(listed(2)) < set(listed(7)) < set(listed(30))


def test_with_several_samples_each_problem_gets_a_transcript_before_any_gets_two(text, tmp_path):
    evaluate_command(str(text), [f"run.dir={tmp_path}", "eval.samples=4", "eval.temperature=1", "eval.record=6"])
    prompts = [json.loads(path.read_text())["prompt"] for path in tmp_path.glob("episodes/*/*.json")]
    assert len(prompts) == 6 and len(set(prompts)) == 5


def test_a_recipe_whose_engine_spans_gpus_is_evaluated_on_one():
    config = recipes.load("gsm8k_grpo_qwen25")
    assert config.engine.tensor_parallel > 1
    recipes.restrict_to_one_device(config, set())
    assert [placed.gpus for placed in place(config, Cluster(1, 1)).by_role["engine"]] == [(0,)]


@pytest.mark.slow
def test_1_3_and_7_environments_give_the_same_records(tmp_path, capsys):
    train(tmp_path, "metaworld_ppo_mlp", "env.id=reach+push", "smoke=true", "optim.lr=3e-2", "run.eval_every=0")
    settings = ["env.max_steps=40", "eval.episodes=9", "eval.record=0"]
    (one, shown), (three, _), (seven, _) = (
        evaluate(capsys, tmp_path, *settings, f"env.num_envs={n}") for n in (1, 3, 7)
    )
    assert one["episodes"] == three["episodes"] == seven["episodes"]
    assert len({(row["task"], row["seed"], row["return"]) for row in one["episodes"]}) == 9
    assert [(row["task"], row["count"], row["horizon"]) for row in one["tasks"]] == [
        ("reach-v3", 5, 40),
        ("push-v3", 4, 40),
    ]
    assert one["interval"] == list(wilson(one["successes"], 9)) and one["simulator_errors"] == 0
    assert one["protocol"]["departures"] == ["env.max_steps=40", "eval.episodes=9 in place of 100"]
    assert one["simulator"].keys() == {"metaworld", "mujoco"} and "success_at_end" in one["means"]
    assert "Protocol: metaworld, but with env.max_steps=40" in shown and "push-v3" in shown


def test_batches_of_a_fixed_size_drop_their_fillers():
    spec = Spec(["a"], range(1), range(1), 1, {"state": (3,)}, (2,))
    policy, sizes = MLP(MLPConfig(), spec, critic=True), []
    engine = HFEngine(HFEngineConfig(), policy, Compute(torch.device("cpu"), torch.float32))
    obs, keys = {"state": torch.randn(7, 3)}, seeds.key(torch.arange(7))
    padded = engine._decide(obs, keys, lambda o, k: sizes.append(len(k)) or policy.act(o, k, 1.0), fixed_rows=4)
    assert sizes == [4, 4]
    torch.testing.assert_close(padded, asyncio.run(engine.act(obs, keys, 1.0)))


@pytest.mark.parametrize(
    ("protocol", "settle", "seed", "limit", "temperature", "ending"),
    [
        (None, 10, 0, None, 0, "terminate"),
        ("openpi", 10, 7, None, 0, "terminate"),
        ("rlinf", 15, 0, 320, 0, "never"),
    ],
)
def test_liberos_protocols(protocol, settle, seed, limit, temperature, ending):
    chosen = [f"eval.protocol={protocol}"] * bool(protocol)
    config = recipes.load("maniskill_ppo_smallvla", ["env=libero", "env.id=goal", *chosen])
    rules, options = builders.env(config).rules(), builders.env(config).factory().keywords
    assert (options["settle_steps"], options["script_seed"], options["image_size"]) == (settle, seed, 256)
    assert (rules.max_steps, config.eval_temperature, rules.eval_early_end) == (limit, temperature, ending)
    assert config.protocol.name == (protocol or "openvla") and not list(
        config.env.benchmark_differences(config.protocol)
    )
    config.env.settle_steps = 3
    assert config.env_settings["settle_steps"] == 3 and [*config.env.benchmark_differences(config.protocol)] == [
        "env.settle_steps=3"
    ]


@pytest.mark.parametrize(
    ("policy", "suite", "limit", "gripper", "temperature"),
    [
        ("pi0", "spatial", 240, -1, 0),
        ("pi05", "10", 480, -1, 0),
        ("groot", "object", 256, -1, 0),
        ("openvla_oft", "goal", 512, 0, 1.6),
    ],
)
def test_rlinfs_protocol_belongs_to_a_policy_and_a_suite(policy, suite, limit, gripper, temperature):
    config = recipes.load(f"libero_ppo_{policy}", [f"env.id=libero_{suite}"])
    assert (builders.env(config).rules().max_steps, config.eval_temperature) == (limit, temperature)
    assert builders.env(config).factory().keywords["settle_gripper"] == gripper


def watch(path):
    frames = imageio_ffmpeg.read_frames(f"{path}.mp4")
    width, height = next(frames)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in frames]).astype(int)


def test_a_video_shows_the_instruction_and_the_outcome(tmp_path):
    for name, caption, success in (("a", "open the drawer", True), ("b", "'; rm %{x} \\n ü", False), ("c", "", False)):
        video = Video(str(tmp_path / name), caption, 5)
        for step in range(3):
            video.add(np.full((31, 33, 3), 99, dtype=np.uint8), step, success and step == 2)
        video.write()
    won, lost, mute = (watch(tmp_path / name) for name in "abc")
    assert len(won) == 2 + 5 and won[0, :28].max() > 200 > mute[0, :12].max() and abs(won - lost)[0, :28].max() > 100
    assert won[-1, -3, -3].argmax() == 1 and lost[-1, -3, -3].argmax() == 0 and lost[0, -3, -3].max() < 60


SIMULATORS = {
    "libero": ["env.id=libero_goal", "env.reach_reward=1", "env.wrist_camera=false", "env.settle_steps=2"],
    "metaworld": ["env.id=MT10"],
}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
@pytest.mark.parametrize("simulator", [pytest.param("libero", marks=pytest.mark.long), "metaworld"])
def test_the_small_vla_trains_on_pixels_through_config_alone(simulator, algorithm, tmp_path):
    settings = [f"env={simulator}", *SIMULATORS[simulator], "env.image_size=64", "warmup.episodes=0", "smoke=true"]
    settings += [f"algorithm={algorithm}", "rollout.group_size=2", "optim.critic_only_steps=0", "run.save_every=1"]
    lines = train(tmp_path, "maniskill_ppo_smallvla", *settings, "run.eval_every=0")
    assert len(lines) == 2 and all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in lines)
    first, second = ({k: v for k, v in weights(tmp_path, step).items() if k.startswith("see.")} for step in (1, 2))
    assert first and not same(first, second) and lines[0]["reward"] != lines[1]["reward"]
