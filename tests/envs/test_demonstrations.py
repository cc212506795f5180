"""Recorded demonstrations, in each format, as an environment."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from pyarrow import parquet

from common import train
from recorded import TASKS, demonstrations, write_hdf5, write_lerobot
from triga import UserError, cli
from triga_envs.adapters import demonstrations as replay
from triga_envs.protocol import HELD_OUT
from vlas import build, tiny

WRITERS = {
    "hdf5": write_hdf5,
    "hdf5, regenerated": partial(write_hdf5, regenerated=True),
    **{
        f"lerobot {v}, {kind}": partial(write_lerobot, version=v, video=kind == "video")
        for v in (2, 3)
        for kind in ("png", "video")
    },
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_frame_comes_with_its_state_its_instruction_and_the_actions_after_it(name, tmp_path):
    episodes, seen = demonstrations(), Counter()
    simulator = replay.make(str(WRITERS[name](tmp_path / "data", episodes)), {}, 3)
    for seed in range(120):
        simulator.reset(0, seed)
        obs = simulator.observe()
        number, step = divmod(round(10 * float(obs["state"][7])), 10)
        episode, ends = episodes[number], []
        seen[number, step] += 1
        assert obs["instruction"] == TASKS[episode["task"]] and np.array_equal(obs["state"], episode["state"][step])
        for camera in ("image", "wrist_image"):
            upright = obs[camera][::-1, ::-1] if simulator.upside_down else obs[camera]
            assert np.abs(upright - episode[camera][step].astype(int)).mean() <= 6 * ("video" in name)
        for ahead in range(3):
            action, _ = simulator.expert(None)
            assert np.array_equal(action, episode["action"][min(step + ahead, len(episode["action"]) - 1)])
            ends.append(bool(simulator.step(action).end))
        assert ends == [False, False, True]
    assert len(seen) == 12 and max(seen.values()) < 24


def edit_info(folder, change):
    info = json.loads((folder / "meta/info.json").read_text())
    change(info)
    (folder / "meta/info.json").write_text(json.dumps(info))


FIRST = "data/chunk-000/episode_000000.parquet"
FAULTS = {
    "set env.columns.image to one of: image, top": lambda f: edit_info(
        f, lambda i: i["features"].update(top={"dtype": "image"})
    ),
    "version v1.6": lambda f: edit_info(f, lambda info: info.update(codebase_version="v1.6")),
    "2 of its 3 episodes": lambda f: (f / FIRST).unlink(),
    "000000.parquet is a Git LFS pointer": lambda f: (f / FIRST).write_text("version https://git-lfs.github.com/spec"),
    "000000.parquet cannot be read": lambda f: (f / FIRST).write_bytes(b"PAR1"),
    "tasks.jsonl cannot be read": lambda f: (f / "meta/tasks.jsonl").unlink(),
    "neither a LeRobot": lambda f: (f / "meta/info.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_data_set_is_refused_by_name(message, tmp_path):
    FAULTS[message](folder := write_lerobot(tmp_path / "data", demonstrations(), 2, video=False))
    with pytest.raises(UserError, match=message):
        replay.make(str(folder), {}, 1)


def test_columns_can_be_chosen_and_a_bad_row_is_named(tmp_path):
    episodes = demonstrations()
    episodes[1]["action"][2, 0] = np.nan
    folder = str(write_lerobot(tmp_path / "data", episodes, 2, video=False))
    swapped = replay.read(folder, (("image", "wrist_image"),)).look(0, 1)
    assert np.array_equal(swapped["image"], episodes[0]["wrist_image"][1]) and "wrist_image" not in swapped
    with pytest.raises(UserError, match=r"env.columns.state: .* has no stat. Did you mean state\?"):
        replay.make(folder, {"state": "stat"}, 1)
    with pytest.raises(UserError, match=r"episode_000001.parquet: episode 1 .* not all finite numbers, at step 2"):
        replay.read(folder, ()).sample(1)


def test_fine_tuning_is_the_same_from_either_format_and_fits_its_statistics(random_vlas, tmp_path, capsys):
    episodes = demonstrations()[::2]
    sources = [write_hdf5(tmp_path / "hdf5", episodes), write_lerobot(tmp_path / "lerobot", episodes, 3, video=False)]
    settings = [*tiny(random_vlas, "pi0"), "smoke=true", "env.chunk=2", "policy.horizon=2", "env.processes=1"]
    runs = [train(source.with_suffix(".run"), "libero_sft_pi0", *settings, f"env.id={source}") for source in sources]
    assert runs[0] == runs[1] and runs[0][0]["grad_norm"] > 0 and not {"reward", "success"} & runs[0][0].keys()

    assert cli.main(["export", str(tmp_path / "hdf5.run"), "--to", str(tmp_path / "out")]) == 0
    figures = json.loads((tmp_path / "out/assets/physical-intelligence/libero/norm_stats.json").read_text())
    moves = [
        e["action"][min(t + k, len(e["action"]) - 1), 0] - e["state"][t, 0]
        for e in episodes
        for t in range(len(e["action"]))
        for k in (0, 1)
    ]
    assert figures["norm_stats"]["actions"]["mean"][0] == pytest.approx(np.mean(moves), abs=1e-6)
    assert figures["norm_stats"]["state"]["std"] == pytest.approx(np.concatenate([e["state"] for e in episodes]).std(0))

    (tmp_path / "hdf5/task0.hdf5").unlink()
    write_hdf5(tmp_path / "other", demonstrations()[1:]).joinpath("task0.hdf5").rename(tmp_path / "hdf5/task0.hdf5")
    replay.read.cache_clear()
    assert cli.main(["export", str(tmp_path / "hdf5.run"), "--to", str(tmp_path / "again")]) == 0
    again = json.loads(next((tmp_path / "again").glob("assets/**/norm_stats.json")).read_text())["norm_stats"]
    for what, field in (
        ("actions", "mean"),
        ("state", "std"),
    ):  # It keeps those that it was trained with.
        assert again[what][field] == pytest.approx(figures["norm_stats"][what][field])


def test_a_gripper_of_0_and_1_is_not_taken_for_liberos(random_vlas, tmp_path):
    episodes = demonstrations()
    for episode in episodes:
        episode["action"][:, 6] = episode["action"][:, 6] > 0
    with pytest.raises(UserError, match=r"never negative.*policy.gripper=none"):
        build("libero_sft_openvla", *tiny(random_vlas, "openvla"), f"env.id={write_hdf5(tmp_path / 'data', episodes)}")


def test_flow_matching_draws_new_noise_for_every_update(vla, tmp_path, monkeypatch):
    from triga_embodied.vla.pi0.model import Pi0

    keys, draw = [], Pi0.draw_noise
    monkeypatch.setattr(Pi0, "draw_noise", lambda self, given, count: keys.append(given) or draw(self, given, count))
    train(tmp_path, vla("pi05"), "algorithm=sft", "optim.epochs=2", "run.steps=2", "env.steps=1", "policy.cameras=1")
    assert len(torch.cat(keys[1:]).unique()) == 3 * 2 * 2  # the first were the rehearsal's


def test_a_state_and_an_action_in_several_columns_are_laid_end_to_end(tmp_path):
    episodes = demonstrations()
    folder = write_lerobot(tmp_path / "data", episodes, 2, video=False)
    parts = {"observation.state.arm": ("state", 0, 7), "observation.state.grip": ("state", 7, 8)}
    parts |= {"action.arm": ("action", 0, 6), "action.grip": ("action", 6, 7)}
    features = json.loads((folder / "meta/info.json").read_text())["features"]
    whole = [name for name in features if name.endswith(("state", "action", "actions"))]
    for file, episode in zip(sorted(folder.glob("data/*/*.parquet")), episodes, strict=True):
        table = parquet.read_table(file).drop_columns(whole)
        for name, (key, start, stop) in parts.items():
            table = table.append_column(name, [episode[key][:, start:stop].squeeze().tolist()])
        parquet.write_table(table, file)
    features = {name: feature for name, feature in features.items() if name not in whole}
    features |= {name: {"dtype": "float32", "shape": [stop - start]} for name, (_, start, stop) in parts.items()}
    edit_info(folder, lambda info: info.update(features=features))

    recording = replay.read(str(folder), ())
    np.testing.assert_equal(recording.numbers(1), (episodes[1]["action"], episodes[1]["state"]))
    assert recording.state_names[6:] == ["state.arm_6", "state.grip"]
    chosen = replay.read(str(folder), replay.hashable({"state": ["observation.state.grip", "action.grip"]}))
    assert np.array_equal(chosen.numbers(0)[1][:, 0], episodes[0]["state"][:, 7])
    assert np.array_equal(chosen.numbers(0)[0], episodes[0]["action"])


def test_held_out_demonstrations_are_never_trained_on(tmp_path):
    episodes = [episode for _ in range(4) for episode in demonstrations()][:10]
    for number, episode in enumerate(episodes):
        episode["state"][:, 7] = number
    simulator = replay.make(
        str(write_lerobot(tmp_path / "data", episodes, 3, video=False)), {}, 1, pixels=False, held_out=0.2
    )

    def drawn(first_seed):
        return {simulator.reset(0, first_seed + n) or int(simulator.observe()["state"][7]) for n in range(200)}

    assert drawn(0) == {2, 7} and drawn(HELD_OUT) == set(range(10)) - {2, 7} and list(simulator.observe()) == ["state"]
