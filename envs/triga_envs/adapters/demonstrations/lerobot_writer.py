"""Writing trajectories as a LeRobot data set of version 3, with a table and a video of each camera for each episode."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as arrow
import pyarrow.parquet as parquet

from triga_envs.actions import ActionScale
from triga_envs.adapters.demonstrations.lerobot import SIMULATOR_FILE
from triga_envs.errors import UserError
from triga_envs.host.trajectory import Trajectory
from triga_envs.protocol import Spec

_FILES_A_CHUNK = 1000
_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_PLACE}.parquet", f"videos/{{video_key}}/{_PLACE}.mp4"
_QUANTILES = (1, 10, 50, 90, 99)
_SAMPLED_PIXELS = 2000
"""The pixels of each episode and camera from which the colours' statistics are taken."""
_TASK_AS_INDEX = {
    "index_columns": ["task"],
    "columns": [
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    ],
}
"""LeRobot reads its tasks with pandas, and takes their texts from the index."""


Samples = dict[str, np.ndarray]
"""Some of each feature's values, for its statistics."""


class _DataSetFiles:
    """The files of a LeRobot data set. Frames are stored upright, and actions as the commands that the robot took."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder, self._spec = folder, spec
        self._cameras = {key: f"observation.images.{key}" for key in spec.shapes if key.endswith("image")}
        self._tasks: dict[str, int] = {}
        self._count = self.frames = self._fps = 0

    def __len__(self) -> int:
        return self._count

    @property
    def _next_place(self) -> dict[str, int]:
        return dict(zip(("chunk_index", "file_index"), divmod(len(self), _FILES_A_CHUNK), strict=True))

    def _write_videos(self, trajectory: Trajectory) -> tuple[dict[str, np.ndarray], dict[str, Any], Samples]:
        """Begin the next episode. Return its table, its row of `meta/episodes`, and its samples."""
        self._fps = self._fps or max(1, round(trajectory.fps))
        table = self._table(trajectory)
        length = len(table["action"])
        place = self._next_place
        row = {"episode_index": len(self), "tasks": [trajectory.instruction], "length": length}
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + length}
        row |= {f"data/{key}": index for key, index in place.items()}
        row |= {f"meta/episodes/{key}": 0 for key in place}
        samples = {name: values.reshape(length, -1) for name, values in table.items()}
        for key, feature in self._cameras.items():
            frames = trajectory.columns[key][:, ::-1, ::-1] if self._spec.upside_down else trajectory.columns[key]
            _write_video(self._folder / _VIDEO_PATH.format(video_key=feature, **place), frames, self._fps)
            video = {**place, "from_timestamp": 0.0, "to_timestamp": length / self._fps}
            row |= {f"videos/{feature}/{name}": value for name, value in video.items()}
            pixels = frames.reshape(-1, 3)
            chosen = np.random.default_rng(len(self)).integers(len(pixels), size=_SAMPLED_PIXELS)
            samples[feature] = pixels[chosen, :, None, None] / 255
        for feature, values in samples.items():
            row |= {f"stats/{feature}/{name}": figure for name, figure in _statistics(values, length).items()}
        return table, row, samples

    def _write_data(self, table: Mapping[str, np.ndarray]) -> None:
        """Complete the episode that has been begun."""
        columns = {name: _column(values) for name, values in table.items()}
        _write_table(self._folder / _DATA_PATH.format(**self._next_place), columns)
        self._count, self.frames = self._count + 1, self.frames + len(table["action"])

    def _write_tasks(self) -> None:
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        _write_table(self._folder / "meta/tasks.parquet", tasks, {"pandas": json.dumps(_TASK_AS_INDEX)})

    def _write_json(self, statistics: Mapping[str, Any], samples: Samples) -> None:
        spec = self._spec
        simulator = {
            "format": 1,
            "task": spec.tasks[0] if len(spec.tasks) == 1 else None,
            "has_instructions": "instruction" in spec.shapes,
            "cameras": self._cameras,
            "upside_down": spec.upside_down,
            "controller": spec.about.get("controller"),
            "choices": spec.choices,
            "action_ranges": [each._asdict() for each in spec.action_ranges or ()],
        }
        for path, contents in (
            ("meta/stats.json", statistics),
            (SIMULATOR_FILE, simulator),
            ("meta/info.json", self._info(samples)),
        ):
            with _replacing(self._folder / path) as partial:
                partial.write_text(json.dumps(contents) + "\n", encoding="utf-8")

    def _table(self, trajectory: Trajectory) -> dict[str, np.ndarray]:
        columns, steps = trajectory.columns, np.arange(len(trajectory.columns["action"]))
        return {
            **({"observation.state": columns["state"].astype(np.float32)} if "state" in columns else {}),
            "action": self._commands(columns["action"]),
            "executed_action": self._commands(columns["executed_action"]),
            "next.reward": columns["reward"].astype(np.float32),
            "next.success": columns["success"],
            "next.terminated": columns["terminated"],
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, len(self)),
            "index": self.frames + steps,
            "task_index": np.full_like(steps, self._tasks.setdefault(trajectory.instruction, len(self._tasks))),
            **trajectory.notes,
        }

    def _commands(self, actions: np.ndarray) -> np.ndarray:
        spec = self._spec
        if spec.action_ranges:
            actions = ActionScale(spec.action_ranges, spec.choices)(actions)
        elif spec.saturation_limits:
            actions = actions.clip(*np.transpose(spec.saturation_limits))
        return actions.astype(np.float32)

    def _info(self, samples: Samples) -> dict[str, Any]:
        names = {"observation.state": self._spec.names("state"), "action": self._spec.names("action")}
        features: dict[str, Any] = {
            feature: {"dtype": values.dtype.name, "shape": [values.shape[1]], "names": names.get(feature)}
            for feature, values in samples.items()
        }
        for key, feature in self._cameras.items():
            height, width, channels = shape = self._spec.shapes[key]
            video: dict[str, Any] = {
                "height": height,
                "width": width,
                "channels": channels,
                "fps": self._fps,
                "is_depth_map": False,
            }
            video |= {"codec": "h264", "pix_fmt": _pixel_format(height, width)}
            info = {f"video.{name}": value for name, value in video.items()} | {"has_audio": False}
            features[feature] = {
                "dtype": "video",
                "shape": shape,
                "names": ["height", "width", "channels"],
                "info": info,
            }
        return {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": len(self),
            "total_frames": self.frames,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._cameras else None,
            "features": features,
        }


class LeRobotWriter(_DataSetFiles):
    """The writer of a LeRobot data set, an episode at a time. `finish` completes it."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        super().__init__(folder, spec)
        self._episodes: list[dict[str, Any]] = []
        self._samples: list[Samples] = []

    def add(self, trajectory: Trajectory) -> None:
        table, row, samples = self._write_videos(trajectory)
        self._write_data(table)
        self._samples.append(samples)
        self._episodes.append(row)

    def finish(self) -> None:
        """Write the data set's `meta` folder, for the episodes that have been added whole."""
        for unfinished in self._folder.glob(f"**/{_PLACE.format(**self._next_place)}.*"):
            unfinished.unlink()
        episodes = {name: [row[name] for row in self._episodes] for name in self._episodes[0]}
        _write_table(self._folder / "meta/episodes/chunk-000/file-000.parquet", episodes)
        self._write_tasks()
        statistics = {
            feature: _statistics(np.concatenate([each[feature] for each in self._samples]), self.frames)
            for feature in self._samples[0]
        }
        self._write_json(statistics, self._samples[0])


class GrowingDataSet(_DataSetFiles):
    """A LeRobot data set that is whole after each episode, and that goes on from the one in its folder.

    An episode counts once its table is there. Its statistics' quantiles are means over episodes, as LeRobot's own are.
    """

    def __init__(self, folder: Path, spec: Spec) -> None:
        super().__init__(folder, spec)
        self._statistics: dict[str, dict[str, list]] = {}
        if not (folder / "meta/info.json").exists():
            return
        info = json.loads((folder / "meta/info.json").read_bytes())
        sizes = {"action": spec.action_shape, "observation.state": spec.shapes.get("state")}
        for feature, shape in (sizes | {name: spec.shapes[key] for key, name in self._cameras.items()}).items():
            if (stored := info["features"].get(feature, {}).get("shape")) != (shape and list(shape)):
                raise UserError(f"{folder} has another robot's episodes, with {feature} of {stored}. Move it away.")
        self._statistics, self._fps = json.loads((folder / "meta/stats.json").read_bytes()), info["fps"]
        self._tasks = {
            row["task"]: row["task_index"] for row in parquet.read_table(folder / "meta/tasks.parquet").to_pylist()
        }
        lengths = [parquet.read_metadata(file).num_rows for file in folder.glob("data/*/*.parquet")]
        self._count, self.frames = len(lengths), sum(lengths)

    def append(self, trajectory: Trajectory) -> None:
        known_tasks, place = len(self._tasks), self._next_place
        table, row, samples = self._write_videos(trajectory)
        row |= {f"meta/episodes/{key}": index for key, index in place.items()}
        file = self._folder / f"meta/episodes/{_PLACE.format(**place)}.parquet"
        _write_table(file, {name: [value] for name, value in row.items()})
        if len(self._tasks) > known_tasks:
            self._write_tasks()
        self._write_data(table)
        for feature in samples:
            prefix = f"stats/{feature}/"
            own = {name.removeprefix(prefix): figure for name, figure in row.items() if name.startswith(prefix)}
            self._statistics[feature] = _merged(self._statistics[feature], own) if feature in self._statistics else own
        self._write_json(self._statistics, samples)


def _merged(first: Mapping[str, list], second: Mapping[str, list]) -> dict[str, list]:
    """Return the statistics of two sets of frames together."""
    both = {name: np.array([first[name], second[name]], np.float64) for name in first}
    counts = both.pop("count")[:, 0]
    merged = {name: np.average(pair, 0, counts) for name, pair in both.items()}
    variance = np.average(both["std"] ** 2 + (both["mean"] - merged["mean"]) ** 2, 0, counts)
    merged |= {"min": both["min"].min(0), "max": both["max"].max(0), "std": np.sqrt(variance)}
    return {name: figure.tolist() for name, figure in merged.items()} | {"count": [int(counts.sum())]}


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Give a file to write, which then takes the place of `path` whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    yield (partial := path.with_name(f"{path.name}.partial"))
    with partial.open("rb") as written:
        os.fsync(written.fileno())
    partial.replace(path)


def _column(values: np.ndarray) -> Any:
    """Turn [steps, ...] values into a column. LeRobot keeps a feature of one number as that number, and not a list."""
    flat, width = arrow.array(values.ravel()), values[0].size
    return flat if width == 1 else arrow.FixedSizeListArray.from_arrays(flat, width)


def _statistics(values: np.ndarray, frames: int) -> dict[str, list]:
    values = values.astype(np.float64)
    figures = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    figures |= zip((f"q{percent:02}" for percent in _QUANTILES), np.percentile(values, _QUANTILES, axis=0), strict=True)
    return {name: figure.tolist() for name, figure in figures.items()} | {"count": [frames]}


def _write_table(path: Path, columns: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> None:
    with _replacing(path) as partial:
        parquet.write_table(arrow.table(columns, metadata=metadata), partial)


def _pixel_format(height: int, width: int) -> str:
    """Return the format that every player reads, unless a side is odd, which it cannot hold."""
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def _write_video(path: Path, frames: np.ndarray, fps: int) -> None:
    """Encode [steps, height, width, 3] frames. Every second one is a key frame, so that any is quick to read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as video:
        stream = video.add_stream("libx264", fps, {"g": "2", "crf": "18"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.pix_fmt = _pixel_format(*frames.shape[1:3])
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        video.mux(stream.encode())
