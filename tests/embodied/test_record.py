"""`triga record`, and fine-tuning on what it writes."""

import json
import pickle
import re
import subprocess

import numpy as np
import pytest
import torch

import triga
from arena import ARENA, Arena
from common import ROOT, metrics, train
from triga import cli, seeds
from triga.rollout.schedule import training_episodes
from triga_embodied.vla.robot import augmentation
from triga_envs import Spec
from triga_envs.adapters import demonstrations
from vlas import build, observations

SEEING = [
    "env.pixels=true",
    "env.kwargs={cameras:2,upside_down:true,tasks:[near,far]}",
    "env.chunk=2",
]


def record(folder, *arguments, status=0):
    assert cli.main(["record", *map(str, arguments), "--to", str(folder)]) == status
    return folder


def experts_steps(episodes, **options):
    """What the expert sees and does in a recording's episodes, worked out without Triga's host."""
    arena = Arena(**options)
    spec = Spec(arena.tasks, range(len(arena.tasks)), range(0), 0)
    schedule = training_episodes(spec, 0, 1, torch.arange(episodes), seeds.SeedStream.RECORD)
    for task, seed in zip(schedule["task"].tolist(), schedule["seed"].tolist(), strict=True):
        arena.reset(task, seed)
        for _ in range(4):
            obs, (action, _) = arena.observe(), arena.expert(None)
            yield obs | {"action": action, "upright": [arena.frame(camera) for camera in range(arena.cameras)]}
            arena.step(action)


def test_a_recording_gives_back_every_step_as_the_simulator_gave_it(tmp_path):
    folder = record(tmp_path / "data", *ARENA, *SEEING, "--expert", "--episodes", 5)
    recording = demonstrations.read(str(folder), ())
    assert recording.lengths == [4] * 5 and (recording.state_names, recording.action_names) == (
        ["x", "y"],
        ["east", "north"],
    )
    for index, step in enumerate(experts_steps(5, tasks=["near", "far"], cameras=2, upside_down=True)):
        (actions, states), seen = recording.numbers(index // 4), recording.look(*divmod(index, 4))
        assert np.array_equal(states[index % 4], step["state"]) and np.array_equal(actions[index % 4], step["action"])
        assert seen["instruction"] == step["instruction"]
        assert all(np.abs(seen[key] - step[key].astype(int)).mean() < 4 for key in ("image", "wrist_image"))
    assert sorted(path.name for path in folder.iterdir()) == ["data", "meta", "videos"]
    sft = [
        "metaworld_sft_mlp",
        "policy=smallvla",
        "policy.cameras=2",
        "env.pixels=true",
        f"env.id={folder}",
        "eval.sets={}",
    ]
    lines = train(
        tmp_path / "run",
        *sft,
        "env.num_envs=8",
        "env.processes=1",
        "rollout.groups=16",
        "run.steps=2",
        "eval.episodes=8",
    )
    assert lines[2]["eval/loss"] < lines[0]["eval/loss"] and lines[2]["grad_norm"] > 0


def test_the_perceptron_imitates_a_recording_and_is_evaluated_in_the_simulator_as_it_trains(tmp_path, capsys):
    folder = record(tmp_path / "data", *ARENA, "--expert", "--successes", "--episodes", 30)
    simulator = [
        "eval.sets.metaworld.env=gymnasium",
        f"eval.sets.metaworld.{ARENA[1]}",
        "eval.sets.metaworld.env.processes=1",
        "eval.sets.metaworld.env.max_steps=4",
    ]
    small = ["rollout.groups=256", "env.processes=1", "run.steps=12", "eval.record=0", "eval.episodes=16"]
    first, *_, last = train(tmp_path / "sft", "metaworld_sft_mlp", f"env.id={folder}", *simulator, *small)
    assert (
        first["eval/metaworld/success"] < 0.3
        and last["eval/metaworld/success"] > 0.9
        and last["eval/loss"] < first["eval/loss"]
    )
    assert triga.load_policy(tmp_path / "sft").infer({"state": [0.2, -0.1]})["actions"][0] == pytest.approx(
        [-0.2, 0.1], abs=0.1
    )
    assert cli.main(["eval", str(tmp_path / "sft")]) == 0
    assert json.loads(capsys.readouterr().out)["sets"]["metaworld"]["success"] == last["eval/metaworld/success"]
    branch = train(tmp_path / "ppo", *ARENA, f"run.init_from={tmp_path / 'sft'}", "eval.episodes=16")
    assert branch[0]["eval/return"] == last["eval/metaworld/return"]
    record(tmp_path / "own", tmp_path / "sft", status=2)
    assert "`triga record RECIPE run.init_from=" in capsys.readouterr().err
    record(tmp_path / "own", *ARENA, f"run.init_from={tmp_path / 'sft'}", "--episodes", 4)
    assert "4 of the 4 that ran succeeded" in capsys.readouterr().err


@pytest.mark.slow
def test_a_data_set_that_lacks_the_bounds_of_its_actions_is_given_them_or_refused(tmp_path):
    folder = record(tmp_path / "data", *ARENA, "--expert", "--episodes", 5)
    sft = ["metaworld_sft_mlp", f"env.id={folder}", "rollout.groups=16", "env.processes=1", "run.steps=2"]
    sft += ["eval.record=0", "eval.episodes=4"]
    simulator = [f"eval.sets.metaworld.{setting}" for setting in ("env=gymnasium", ARENA[1], "env.processes=1")]
    noted = train(tmp_path / "noted", *sft, *simulator)
    (folder / "meta/triga.json").unlink()
    bounds = ["env.action_low=[-0.5,-0.5]", "env.action_high=[0.5,0.5]"]
    with pytest.raises(triga.UserError, match=re.escape("Fine-tune it with '{}' '{}'".format(*bounds))):
        train(tmp_path / "given", *sft, *simulator)
    assert train(tmp_path / "given", *sft, *simulator, *bounds) == noted
    train(tmp_path / "raw", *sft, "eval.sets={}")
    with pytest.raises(triga.UserError, match=re.escape(bounds[0])):
        train(tmp_path / "branch", *ARENA, f"run.init_from={tmp_path / 'raw'}", "run.steps=0")


@pytest.mark.parametrize(("noted", "message"), [({"task": "far"}, "it shows far"), ({"task": "lift"}, "it shows lift")])
def test_demonstrations_of_another_task_are_refused(noted, message, tmp_path):
    file = record(tmp_path / "data", *ARENA, "--expert", "--episodes", 2) / "meta/triga.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | noted))
    rlpd = [
        "gymnasium_sac_mlp",
        *ARENA[1:],
        "algorithm=rlpd",
        f"replay.demonstrations={tmp_path / 'data'}",
        "smoke=true",
    ]
    with pytest.raises(triga.UserError, match=rf"{message}, and this run trains on near.*other_task"):
        train(tmp_path / "run", *rlpd)


@pytest.mark.slow
def test_a_runs_policy_is_recorded_and_only_its_successes_are_kept(tmp_path, capsys):
    train(tmp_path / "run", *ARENA, "env.kwargs.tolerance=0.6")
    policy = triga.load_policy(tmp_path / "run")
    folders = [
        record(tmp_path / str(n), tmp_path / "run", "--successes", "--episodes", 3, f"env.num_envs={n}") for n in (1, 3)
    ]
    assert "Recorded 3 episodes, of 12 frames" in (said := capsys.readouterr().err) and "of the 3 that" not in said
    for episode in range(3):
        (actions, states), again = (demonstrations.read(str(folder), (), False).numbers(episode) for folder in folders)
        assert np.array_equal(actions, again[0]) and np.linalg.norm(states + actions / 2, axis=1).min() < 0.6
        assert policy.infer({"state": states[1]})["actions"][0] == pytest.approx(actions[1] / 2, abs=1e-6)

    record(tmp_path / "none", tmp_path / "run", "--successes", "--episodes", 1, "env.kwargs.tolerance=0", status=1)
    assert "none of 20 episodes succeeded" in capsys.readouterr().err and not list(tmp_path.glob("*none*"))
    record(tmp_path / "few", tmp_path / "run", "--successes", "--episodes", 9, "env.kwargs.tolerance=0.15", status=1)
    assert 0 < len(demonstrations.read(str(tmp_path / "few"), (), False).lengths) < 9


def test_what_cannot_be_recorded_is_refused(text, tmp_path, capsys):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").touch()
    for folder, arguments, message in [
        ("a", [text], "needs a robot's simulator"),
        ("a", ["gymnasium_ppo_mlp", "--expert", "env.processes=1"], "CartPole-v1 has no scripted expert"),
        ("a", [*ARENA, "--episodes", 0], "at least 1"),
        ("taken", ARENA, "is there already"),
    ]:
        record(tmp_path / folder, *arguments, status=2)
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["taken", "notes.txt"]


READ_WITH_LEROBOT = """
import pickle, sys
from lerobot.datasets.lerobot_dataset import LeRobotDataset
data = LeRobotDataset("local/recorded", root=sys.argv[1], video_backend="pyav")
rows = [data[index] for index in range(len(data))]
rows = [{key: value if isinstance(value, str) else value.tolist() for key, value in row.items()} for row in rows]
pickle.dump((rows, data.meta.stats["action"]["mean"].tolist(), data.meta.names["action"]), open(sys.argv[2], "wb"))
"""


@pytest.mark.lerobot
@pytest.mark.parametrize("side", [32, 33])
def test_lerobot_itself_reads_a_recording(side, tmp_path):
    folder = record(tmp_path / "data", *ARENA, *SEEING, f"env.kwargs.side={side}", "--expert", "--episodes", 3)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    python = ROOT / ".venv-lerobot/bin/python"
    subprocess.run([python, "-c", READ_WITH_LEROBOT, folder, tmp_path / "read"], env=offline, check=True)
    rows, mean, names = pickle.loads((tmp_path / "read").read_bytes())
    steps = list(experts_steps(3, tasks=["near", "far"], cameras=2, upside_down=True, side=side))
    for row, step in zip(rows, steps, strict=True):
        assert row["observation.state"] == step["state"].tolist() and row["action"] == (step["action"] / 2).tolist()
        assert row["task"] == step["instruction"]
        for key, upright in zip(("image", "wrist_image"), step["upright"], strict=True):
            assert np.abs(255 * np.transpose(row[f"observation.images.{key}"], (1, 2, 0)) - upright).mean() < 4
    assert mean == pytest.approx(np.mean([step["action"] / 2 for step in steps], 0)) and names == ["east", "north"]


@pytest.mark.learn
def test_on_metaworld_fine_tuning_beats_the_untrained_policy_and_ppo_beats_fine_tuning(tmp_path):
    from pages import run_page

    run_page(ROOT / "docs/tutorials/research.md", tmp_path)
    untrained, *_, fine_tuned = (line.get("eval/metaworld/success") for line in metrics(tmp_path / "runs/reach_sft"))
    seeds = [metrics(tmp_path / f"runs/reach_ppo/{seed}") for seed in range(3)]
    assert untrained < fine_tuned < 0.8
    assert all(lines[0]["eval/success"] == fine_tuned < lines[-1]["eval/success"] - 0.15 for lines in seeds)
    assert "Success on wall at step" in (tmp_path / "runs/reach_ppo/report.html").read_text()


def test_the_hue_is_shifted_as_in_hsv():
    import colorsys

    pixels = torch.rand(50, 1, 1, 3, generator=torch.Generator().manual_seed(0))
    pixels[0] = 0.5
    in_hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in pixels.view(-1, 3).tolist())
    expected = [colorsys.hsv_to_rgb((hue - 0.3) % 1, *rest) for hue, *rest in in_hsv]
    assert augmentation._shift_hue(pixels, torch.tensor(-0.3)).view(-1, 3).numpy() == pytest.approx(
        np.array(expected), abs=1e-5
    )


def test_each_authors_augmentation_has_their_ranges_and_depends_on_its_key_alone():
    frames = torch.full((200, 2, 40, 40, 3), 100, dtype=torch.uint8)
    keys = torch.arange(200)
    for name, (low, high) in {"openvla": (100 - 51, 100 + 51), "openpi": (70, 130)}.items():
        centres = augmentation.AUGMENTATIONS[name](frames, keys)[:, 1, 20, 20, 0]
        assert low <= centres.min() < low + 4 and high - 4 < centres.max() <= high
    frames[:, :, :, 20:] = 200
    for name, moves in {"openvla": [True, True], "openpi": [True, False]}.items():
        augmented = augmentation.AUGMENTATIONS[name](frames, keys)
        edges = augmented[:, :, 20, 10:30, 0].float().diff().argmax(-1)
        assert [len(edges[:, camera].unique()) > 1 for camera in (0, 1)] == moves
        assert torch.equal(augmentation.AUGMENTATIONS[name](frames[7:8], keys[7:8]), augmented[7:8])


def test_only_the_demonstrations_that_are_trained_on_are_augmented(vla, tmp_path):
    settings = [
        "algorithm=sft",
        "policy.statistics=unit",
        "optim.lr=0",
        "run.eval_every=1",
        "eval.episodes=2",
        "eval.record=0",
    ]
    plain, augmented = (
        train(tmp_path / how, vla("openvla"), *settings, f"policy.augment={how}") for how in ("none", "openvla")
    )
    assert plain[0] == augmented[0] and plain[1]["loss/policy"] != augmented[1]["loss/policy"]
    cropping, whole = (build(vla("openvla"), "policy.augment=openvla", f"policy.crop={crop}") for crop in (0.5, 1))
    obs = whole.augment_demonstrations(observations(["lift"]), torch.tensor([3]))
    assert torch.equal(cropping.observe(obs)["frames"], whole.observe(obs)["frames"])
