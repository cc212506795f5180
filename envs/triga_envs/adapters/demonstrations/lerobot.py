"""LeRobot's data sets, versions 2 and 3, with frames in the tables or in videos."""

import io
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as parquet
from PIL import Image

from triga_envs.actions import ActionRange, numbered
from triga_envs.adapters.demonstrations.recording import (
    KEYS,
    Columns,
    Recording,
    check_columns,
    checked,
    joined,
    reading,
)
from triga_envs.errors import UserError

log = logging.getLogger("triga.envs")

SIMULATOR_FILE = "meta/triga.json"
"""Where `triga record` notes what a LeRobot data set has no place for, such as the bounds of the actions."""
OBSERVED = "observed"
"""The feature that is false at the steps whose observation only repeats the one before, as inside a robot's chunk."""
_PARTS = {"state": ("observation.state.", "observation.states.", "state."), "action": ("action.", "actions.")}
INTERVENED = "intervened"
_ENDINGS = ("next.terminated", "next.done", "next.success")
"""The features that may say where a task is over. The first that a data set has is taken."""


class _Episode(NamedTuple):
    number: int
    file: Path
    first: int
    """The episode's first row in its table."""


class LeRobot(Recording):
    """Demonstrations in a LeRobot data set."""

    def __init__(self, folder: Path, columns: Columns, pixels: bool | None, scene_state: bool) -> None:
        self._folder = folder
        with reading(folder / "meta/info.json"):
            info = self._info = json.loads((folder / "meta/info.json").read_bytes())
            self._kinds = {name: feature["dtype"] for name, feature in info["features"].items()}
            if not str(version := info["codebase_version"]).startswith(("v2", "v3")):
                raise UserError(f"{folder} is a LeRobot data set of version {version}. Versions 2 and 3 can be read.")
        self._has_instructions = True
        if (folder / SIMULATOR_FILE).exists():
            columns = self._read_simulator(folder / SIMULATOR_FILE) | dict(columns)
        self.has_frames = bool(_cameras(self._kinds)) if pixels is None else pixels
        self._columns = _choose(self._kinds, columns, self.has_frames, folder)
        if scene_state and "state" not in columns and (scene := _scene(self._kinds, self._columns, self.has_frames)):
            self._columns["state"] = [*self._columns.get("state", ()), *scene]
        _warn_of_unread(self._kinds, self._columns, self.has_frames, folder)
        self.state_names, self.action_names = (
            [name for column in self._columns.get(key, ()) for name in _names(column, info["features"][column])]
            for key in ("state", "action")
        )
        self._tasks = _tasks(folder / "meta")
        self._videos = {
            row["episode_index"]: row
            for file in sorted(folder.glob("meta/episodes/*/*.parquet"))
            for row in _rows(file, r"episode_index|videos/.*")
        }
        # The tables say where each episode is. Some converted data sets' indices have it wrong.
        self._episodes, self.lengths = [], []
        for file in sorted(folder.glob("data/**/*.parquet")):
            with reading(file):
                numbers = parquet.read_table(file, columns=["episode_index"])["episode_index"].to_numpy()
            firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
            self._episodes += [_Episode(int(numbers[first]), file, int(first)) for first in firsts]
            self.lengths += np.diff(firsts, append=len(numbers)).tolist()
        if len(self._episodes) < info.get("total_episodes", 0):
            raise UserError(f"{folder} has {len(self._episodes)} of its {info['total_episodes']} episodes under data/.")

    def recorded_numbers(self, episode: int) -> tuple[np.ndarray, np.ndarray]:
        number, file, first = self._episodes[episode]
        wanted = [self._columns["action"], self._columns.get("state", [])]
        with reading(file):
            rows = _slice(file, [*wanted[0], *wanted[1]], first, self.lengths[episode]).to_pydict()
            commands, states = (joined([rows[name] for name in names]) for names in wanted)
            return checked(commands, states, f"{file}: episode {number}")

    def executed_actions(self, episode: int) -> np.ndarray:
        if "executed_action" not in self._kinds:
            return super().executed_actions(episode)
        number, file, first = self._episodes[episode]
        with reading(file):
            commands = _slice(file, ["executed_action"], first, self.lengths[episode])["executed_action"].to_pylist()
            return self._in_policy_units(checked(commands, None, f"{file}: episode {number}")[0])

    def outcomes(self, episode: int) -> tuple[np.ndarray, np.ndarray]:
        """Without a reward of its own, a success pays 1, and ends the task."""
        if "next.reward" not in self._kinds:
            if "next.success" not in self._kinds:
                raise UserError(
                    f"{self._folder} has no next.reward or next.success, as `triga record` writes them. For RECAP, "
                    "env.success_classifier can judge its pictures instead."
                )
            successes = self.column(episode, "next.success").astype(bool)
            return successes.astype(np.float32), successes
        number, file, first = self._episodes[episode]
        endings = [name for name in _ENDINGS if name in self._kinds][:1]
        with reading(file):
            rows = _slice(file, ["next.reward", *endings], first, self.lengths[episode]).to_pydict()
            rewards = np.asarray(rows["next.reward"], np.float32).ravel()
        if not np.isfinite(rewards).all():
            raise UserError(f"{file}: episode {number} has a reward that is not a finite number.")
        if endings:
            return rewards, np.asarray(rows[endings[0]], bool).ravel()
        return rewards, (rewards > 0) & (not rewards[:-1].any())  # A reward that comes only at the end is a success's.

    def successes(self, episode: int) -> np.ndarray:
        """A reward will do for a label if it is only ever 0 or 1, as in LeRobot's own RL."""
        if "next.success" in self._kinds:
            return self.column(episode, "next.success").astype(bool)
        if not np.isin(rewards := self.outcomes(episode)[0], (0, 1)).all():
            raise UserError(f"{self._folder} has no next.success, and its next.reward is not just 0 or 1.")
        return rewards.astype(bool)

    def interventions(self, episode: int) -> np.ndarray:
        if INTERVENED not in self._kinds:
            return super().interventions(episode)
        return self.column(episode, INTERVENED).astype(bool)

    def observed_steps(self, episode: int) -> np.ndarray:
        if OBSERVED not in self._kinds:
            return super().observed_steps(episode)
        return np.flatnonzero(self.column(episode, OBSERVED))

    def column(self, episode: int, name: str) -> np.ndarray:
        """Return a feature that has one number for each of an episode's steps."""
        _, file, first = self._episodes[episode]
        with reading(file):
            return np.asarray(_slice(file, [name], first, self.lengths[episode])[name].to_pylist()).ravel()

    def look(self, episode: int, step: int) -> dict[str, Any]:
        number, file, first = self._episodes[episode]
        cameras = {key: names[0] for key, names in self._columns.items() if key.endswith("image")}
        stored = [name for name in cameras.values() if self._kinds[name] != "video"]
        with reading(file):
            (row,) = _slice(file, [*stored, "task_index", "timestamp"], first + step, 1).to_pylist()
            frames = {
                key: self._picture(row[name]) if name in stored else self._frame(name, number, row["timestamp"])
                for key, name in cameras.items()
            }
            if row["task_index"] not in self._tasks:
                raise UserError(
                    f"{self._folder / 'meta'} lists no task {row['task_index']}, which episode {number} has."
                )
        frames = {key: frame[::-1, ::-1] for key, frame in frames.items()} if self.upside_down else frames
        return frames | ({"instruction": self._tasks[row["task_index"]]} if self._has_instructions else {})

    def _read_simulator(self, file: Path) -> dict[str, list[str]]:
        """Have the data set give what the recorded simulator gave. Return the features of its cameras."""
        with reading(file):
            noted = json.loads(file.read_bytes())
            if noted["format"] > 1:
                raise UserError(f"{file} has format {noted['format']}, and this Triga reads up to 1. Upgrade Triga.")
            self.task, self._has_instructions = noted["task"], noted["has_instructions"]
            self.upside_down, self.choices = noted["upside_down"], tuple(noted["choices"])
            self.action_ranges = tuple(ActionRange(**each) for each in noted["action_ranges"])
            self.controller = noted.get("controller")
            return {key: [name] for key, name in noted["cameras"].items()}

    def _picture(self, cell: Mapping[str, Any]) -> np.ndarray:
        source = io.BytesIO(cell["bytes"]) if cell["bytes"] else self._folder / cell["path"]
        return np.asarray(Image.open(source).convert("RGB"))

    def _frame(self, camera: str, episode: int, time: float) -> np.ndarray:
        import av

        prefix = f"videos/{camera}/"
        place = {key.removeprefix(prefix): value for key, value in self._videos.get(episode, {}).items()}
        place |= {"episode_index": episode, "episode_chunk": episode // self._info["chunks_size"], "video_key": camera}
        file, time = self._folder / self._info["video_path"].format(**place), time + place.get("from_timestamp", 0)
        slack = 0.5 / self._info["fps"]
        with reading(file), av.open(str(file)) as video:
            # With open GOPs, as x265 writes, a seek to just before a key frame lands on that key frame.
            for lead_s in (0, 1, 30, time):
                video.seek(int(max(0, time - slack - lead_s) * av.time_base))
                frame = next((frame for frame in video.decode(video=0) if frame.time > time - slack), None)
                if frame is not None and frame.time <= time + slack:
                    return frame.to_ndarray(format="rgb24")
        raise UserError(f"{file} has no frame at {time:.3f} s, where episode {episode} needs one.")


def _cameras(kinds: Mapping[str, str]) -> list[str]:
    return [name for name, kind in kinds.items() if kind in ("image", "video") and "depth" not in name]


def _unread(kinds: Mapping[str, str], chosen: Columns) -> dict[str, str]:
    """Return the observations that no key has taken, with their kinds. The parts of a state that is read are read."""
    taken = {name for names in chosen.values() for name in names}
    parts = _PARTS["state"] if "observation.state" in taken else ()
    return {
        name: kind
        for name, kind in kinds.items()
        if name.startswith("observation.") and name not in taken and not name.startswith(parts)
    }


def _scene(kinds: Mapping[str, str], chosen: Columns, has_frames: bool) -> list[str]:
    """Return the features that follow the robot's in the state.

    Beside frames that is only the one that LeRobot's own policies read. Without them, it is every other number.
    """
    numbers = [name for name, kind in _unread(kinds, chosen).items() if re.match("float|u?int|bool", kind)]
    return [name for name in numbers if name == "observation.environment_state" or not has_frames]


def _warn_of_unread(kinds: Mapping[str, str], chosen: Columns, has_frames: bool, folder: Path) -> None:
    unread = [name for name, kind in _unread(kinds, chosen).items() if has_frames or kind not in ("image", "video")]
    if unread:
        log.warning(f"{folder} also has {', '.join(unread)}, which the policy does not get. env.columns adds any.")


def _choose(kinds: Mapping[str, str], given: Columns, pixels: bool, folder: Path) -> dict[str, list[str]]:
    """Return the features for each key. One that is not `given` is found by its usual names, if only one has them.

    Failing that, a state or an action is all its parts, such as `action.arm` and `action.grip`, in the order listed.
    """
    check_columns(given, list(kinds), folder)
    cameras = _cameras(kinds)
    if pixels and not cameras:
        raise UserError(f"{folder} has no frames. Set env.pixels=false, for a policy that reads only the state.")
    wrists = [name for name in cameras if re.search(r"wrist|hand|gripper|image2$", name)]
    right = [name for name in wrists if "right" in name and len(wrists) > 1]
    usual = {
        "image": [name for name in cameras if name not in wrists],
        "wrist_image": [name for name in wrists if name not in right],
        "right_wrist_image": right,
        "state": [name for name in kinds if name in ("observation.state", "state")],
        "action": [name for name in kinds if name in ("action", "actions")],
    }
    chosen = {key: list(names) for key, names in given.items()}
    taken = {name for names in given.values() for name in names}
    for key in (key for key in KEYS if key not in given and (pixels or not key.endswith("image"))):
        found = [name for name in usual[key] if name not in taken]
        parts = [name for name in kinds if name.startswith(_PARTS.get(key, ()))]
        if len(found) > 1 or (not found and not parts and key in ("image", "action")):
            raise UserError(f"{folder}: set env.columns.{key} to one of: {', '.join(found or kinds)}.")
        if found or parts:
            chosen[key] = found or parts
    return chosen


def _names(column: str, feature: Mapping[str, Any]) -> list[str]:
    """Return the names of a feature's numbers. Data sets give a list, or lists under a key such as `motors`."""
    names, count = feature.get("names") or [], int(np.prod(feature.get("shape", 0)))
    if isinstance(names, dict):
        names = [name for group in names.values() if isinstance(group, list) for name in group]
    return list(map(str, names)) if len(names) == count else numbered(column.removeprefix("observation."), count)


def _tasks(meta: Path) -> dict[int, str]:
    file = meta / "tasks.parquet" if (meta / "tasks.parquet").exists() else meta / "tasks.jsonl"
    with reading(file):
        if file.suffix == ".parquet":
            rows = parquet.read_table(file).to_pylist()
        else:
            rows = [json.loads(line) for line in file.read_text("utf-8-sig").split("\n") if line.strip()]
        return {row["task_index"]: row["task" if "task" in row else "__index_level_0__"] for row in rows}


def _rows(file: Path, pattern: str) -> list[dict[str, Any]]:
    with reading(file):
        names = [name for name in parquet.read_schema(file).names if re.fullmatch(pattern, name)]
        return parquet.read_table(file, columns=names).to_pylist()


def _slice(file: Path, columns: list[str], first: int, count: int) -> Any:
    """Read some rows of a parquet file, from only the row groups that hold them."""
    with parquet.ParquetFile(file) as table:
        ends = np.cumsum([0, *(table.metadata.row_group(group).num_rows for group in range(table.num_row_groups))])
        start, last = np.searchsorted(ends, [first, first + count - 1], side="right") - 1
        groups = table.read_row_groups(range(start, last + 1), columns, use_threads=False)
    return groups.slice(first - ends[start], count)
