"""The same few demonstrations, written in each format."""

import io
import json
import os

import av
import h5py
import numpy as np
import pyarrow as arrow
import pyarrow.parquet as parquet
from PIL import Image

TASKS = ["open the top drawer", "put the bowl on the plate"]
FPS = 10


def demonstrations(lengths=(5, 3, 4)):
    """Upright frames, each a colour of its own with a white top left corner. State and action number the step."""
    rng, made = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        image = np.empty((length, 32, 32, 3), np.uint8)
        for step in range(length):
            image[step] = (20 + 80 * number, 20 + 45 * step, 220 - 45 * step)
        image[:, :8, :8] = 255
        state, action = (rng.uniform(-0.5, 0.5, (length, size)).astype(np.float32) for size in (8, 7))
        state[:, 7], action[:, 6] = number + np.arange(length) / 10, np.sign(action[:, 6])
        task = number % 2
        made.append({"image": image, "wrist_image": 255 - image, "state": state, "action": action, "task": task})
    return made


def write_hdf5(folder, episodes, regenerated=False):
    folder.mkdir()
    for number, episode in enumerate(episodes):
        text = TASKS[episode["task"]]
        name = f"KITCHEN_SCENE10_{text.replace(' ', '_')}_demo" if regenerated else f"task{episode['task']}"
        with h5py.File(folder / f"{name}.hdf5", "a") as file:
            demo = file.require_group("data").create_group(f"demo_{number}")
            if not regenerated:
                file["data"].attrs["problem_info"] = json.dumps({"language_instruction": f'"{text}"'})
            demo["actions"] = episode["action"].astype(np.float64)
            demo["obs/ee_states"], demo["obs/gripper_states"] = np.split(episode["state"], [6], 1)
            for ours, theirs in (("image", "agentview_rgb"), ("wrist_image", "eye_in_hand_rgb")):
                demo[f"obs/{theirs}"] = episode[ours][:, ::-1, ::-1]
    return folder


def write_lerobot(folder, episodes, version, video):
    """Version 2 has openpi's names and a file for each episode. Version 3 has LeRobot's, and one file."""
    names = {"image": "image", "wrist_image": "wrist_image", "state": "state", "action": "actions"}
    if version == 3:
        names = {"image": "observation.images.image", "wrist_image": "observation.images.image2"}
        names |= {"state": "observation.state", "action": "action"}
    cameras = {key: name for key, name in names.items() if "image" in key}
    features = {n: {"dtype": ("video" if video else "image") if k in cameras else "float32"} for k, n in names.items()}
    pattern = {
        2: "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        3: "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }[version]
    info = {"codebase_version": f"v{version}.0", "fps": FPS, "chunks_size": 2, "total_episodes": len(episodes)}
    _file(folder / "meta/info.json").write_text(json.dumps(info | {"features": features, "video_path": pattern}))

    tables = []
    for number, episode in enumerate(episodes):
        length = len(episode["action"])
        columns = {names[key]: episode[key].tolist() for key in ("state", "action")}
        columns |= {} if video else {name: list(map(_png, episode[key])) for key, name in cameras.items()}
        columns |= {"timestamp": np.arange(length, dtype=np.float32) / FPS, "task_index": [episode["task"]] * length}
        tables.append(arrow.table(columns | {"episode_index": [number] * length}))
    if version == 2:
        lines = (json.dumps({"task_index": index, "task": task}) + "\n" for index, task in enumerate(TASKS))
        (folder / "meta/tasks.jsonl").write_text("".join(lines))
        for number, (table, episode) in enumerate(zip(tables, episodes, strict=True)):
            parquet.write_table(table, _file(folder / f"data/chunk-{number // 2:03d}/episode_{number:06d}.parquet"))
            for key, name in cameras.items() if video else ():
                _video(
                    folder / pattern.format(episode_chunk=number // 2, video_key=name, episode_index=number),
                    episode[key],
                )
        return folder
    parquet.write_table(arrow.table({"task_index": [0, 1], "__index_level_0__": TASKS}), folder / "meta/tasks.parquet")
    parquet.write_table(
        arrow.concat_tables(tables), _file(folder / "data/chunk-000/file-000.parquet"), row_group_size=4
    )
    index, zeros = {"episode_index": list(range(len(episodes)))}, [0] * len(episodes)
    for key, name in cameras.items() if video else ():
        starts = np.cumsum([0, *map(len, tables[:-1])]) / FPS
        index |= {f"videos/{name}/chunk_index": zeros, f"videos/{name}/file_index": zeros}
        index[f"videos/{name}/from_timestamp"] = starts
        frames = np.concatenate([episode[key] for episode in episodes])
        _video(folder / pattern.format(video_key=name, chunk_index=0, file_index=0), frames)
    parquet.write_table(arrow.table(index), _file(folder / "meta/episodes/chunk-000/file-000.parquet"))
    return folder


def _file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _png(frame):
    Image.fromarray(frame).save(encoded := io.BytesIO(), "PNG")
    return {"bytes": encoded.getvalue(), "path": None}


def _video(path, frames):
    """AV1, as LeRobot encodes."""
    with av.open(str(_file(path)), "w") as file:
        stream = file.add_stream("libsvtav1", FPS, options={"g": "2", "crf": "10"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 32, 32, "yuv420p"
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())
    # Under root, the encoder leaves its caller at real-time priority, where a busy child would starve the tests.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
