"""Data sets as other programs write them."""

import json

import av
import h5py
import numpy as np
import pyarrow as arrow
import pyarrow.parquet as parquet
import pytest

from common import ROOT, train
from triga import UserError
from triga_envs.adapters import demonstrations

FRAMES = np.zeros((3, 16, 16, 3), np.uint8)
FRAMES[:, :8] = 255
ROBOT = {"robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2, "object": 10}


def write_hdf5(file, cameras, about=(), lang=None, robot=ROBOT):
    with h5py.File(file, "w") as opened:
        opened.create_group("data").attrs.update({"env_args": json.dumps({"env_name": "Lift"}), **dict(about)})
        for number in range(2):
            demo = opened.create_group(f"data/demo_{number}")
            demo["actions"] = np.zeros((3, 7))
            demo.update({f"obs/{name}": np.ones((3, size)) for name, size in robot.items()})
            demo.update({f"obs/{name}": FRAMES - index for index, name in enumerate(cameras)})
            if lang:
                demo.attrs["ep_meta"] = json.dumps({"lang": f"{lang} {number}"})
    return str(file)


def test_a_robomimic_file_is_upright_and_needs_no_columns(tmp_path):
    file = write_hdf5(tmp_path / "image_v15.hdf5", ["agentview_image", "robot0_eye_in_hand_image"])
    recording = demonstrations.read(file, ())
    seen = recording.look(0, 0)
    assert not recording.upside_down
    assert (seen["image"][0, 0, 0], seen["wrist_image"][0, 0, 0], seen["instruction"]) == (255, 254, "Lift")
    assert recording.numbers(0)[1].shape == (3, 9)
    assert demonstrations.read(file, (), False).numbers(0)[1].shape == (3, 19)


def test_a_robocasa_state_has_the_base_and_the_hand_as_seen_from_it(tmp_path):
    mobile = {"robot0_base_pos": 3, "robot0_base_quat": 4, "robot0_base_to_eef_pos": 3, "robot0_base_to_eef_quat": 4}
    file = write_hdf5(tmp_path / "demo.hdf5", ["robot0_agentview_left_image"], robot=ROBOT | mobile)
    assert demonstrations.read(file, ()).numbers(0)[1].shape == (3, 16)


def test_a_robocasa_file_has_an_instruction_for_each_demonstration(tmp_path):
    cameras = ["robot0_agentview_left_image", "robot0_agentview_right_image", "robot0_eye_in_hand_image"]
    recording = demonstrations.read(write_hdf5(tmp_path / "demo.hdf5", cameras, lang="open drawer"), ())
    assert [recording.look(episode, 0)["instruction"] for episode in range(2)] == ["open drawer 0", "open drawer 1"]
    assert [recording.look(0, 0)[key][0, 0, 0] for key in ("image", "camera3_image", "wrist_image")] == [255, 254, 253]


@pytest.mark.parametrize(("convention", "upside_down"), [("opengl", True), ("opencv", False)])
def test_a_libero_file_says_which_way_up_it_is(convention, upside_down, tmp_path):
    file = write_hdf5(tmp_path / "a.hdf5", ["agentview_rgb"], {"macros_image_convention": convention})
    assert demonstrations.read(file, ()).upside_down == upside_down


def write_lerobot(folder, sizes, steps=4, video=False):
    features = {name: {"dtype": "float32", "shape": [size]} for name, size in sizes.items()}
    features |= {"observation.images.top": {"dtype": "video"}} if video else {}
    table = {name: np.full((steps, size), size, "f").tolist() for name, size in sizes.items()}
    table |= {"episode_index": [0] * steps, "task_index": [0] * steps, "timestamp": np.arange(steps) / 10}
    info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 9, "video_path": "top.mp4", "features": features}
    for name in ("meta", "data"):
        (folder / name).mkdir(parents=True)
    parquet.write_table(arrow.table(table), folder / "data/episode.parquet")
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "slide"}')
    return str(folder)


@pytest.mark.parametrize("name", ["observation.environment_state", "observation.block_pose"])
def test_the_scenes_features_follow_the_robots_in_the_state(name, tmp_path):
    folder = write_lerobot(tmp_path, {name: 3, "observation.state": 2, "observation.state.arm": 2, "action": 1})
    assert demonstrations.read(folder, ()).numbers(0)[1][0].tolist() == [2, 2, 3, 3, 3]
    assert demonstrations.read(folder, (), scene_state=False).numbers(0)[1][0].tolist() == [2, 2]


def test_a_feature_that_a_policy_with_cameras_does_not_get_is_named(tmp_path, caplog):
    folder = write_lerobot(tmp_path, {"observation.state": 2, "observation.effort": 3, "action": 1}, video=True)
    assert demonstrations.read(folder, ()).numbers(0)[1].shape == (4, 2)
    assert "also has observation.effort" in caplog.text


@pytest.mark.parametrize("every", [10, 25])
def test_every_frame_of_an_h265_video_is_found(every, tmp_path):
    folder = write_lerobot(tmp_path, {"action": 1}, 60, video=True)
    with av.open(str(tmp_path / "top.mp4"), "w") as video:
        stream = video.add_stream("hevc", 10, options={"g": str(every), "x265-params": "log-level=none:pools=1"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 64, 64, "yuv420p"
        for step in range(60):
            stripes = np.repeat(255 * (step >> np.arange(8) & 1), 8).astype(np.uint8)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.tile(stripes[:, None], (64, 1, 3)), "rgb24")))
        video.mux(stream.encode())
    recording = demonstrations.read(folder, ())
    bits = (recording.look(0, step)["image"][32, 4::8, 0] > 127 for step in range(60))
    assert [int(each @ 2 ** np.arange(8)) for each in bits] == list(range(60))


@pytest.mark.parametrize("policy", ["mlp", "own"])
def test_a_recording_with_no_pictures_is_imitated_as_it_is(policy, tmp_path):
    folder = write_lerobot(tmp_path / "data", {"observation.state": 2, "action": 1})
    recipe = tmp_path / "sft.yaml"
    recipe.write_text(f"defaults: [base, policy: {policy}, env: demonstrations, algorithm: sft]")
    own = [f"policy.id={ROOT}/examples/own_policy.py:Residual"] if policy == "own" else []
    assert train(tmp_path / "run", recipe, f"env.id={folder}", "smoke=true", *own)[-1]["grad_norm"] > 0
    with pytest.raises(UserError, match="has no frames"):
        demonstrations.read(folder, (), True)
