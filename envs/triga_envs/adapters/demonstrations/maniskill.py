"""ManiSkill's own `.h5` demonstrations: a group `traj_N` for each episode, and a `.json` file beside them."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from triga_envs.actions import numbered
from triga_envs.adapters.cameras import main_and_wrist
from triga_envs.adapters.demonstrations.recording import Columns, Recording, check_columns, checked, joined, reading
from triga_envs.errors import UserError


class ManiSkillTrajectories(Recording):
    """Demonstrations in ManiSkill's own files.

    It gives what `env=maniskill` observes. A file without the wanted observations is passed over if another has them.

    That is because ManiSkill writes a replayed file beside the downloaded one, which has none.
    """

    def __init__(self, files: Sequence[Path], columns: Columns, pixels: bool | None) -> None:
        pixels = self.has_frames = any(map(_has_frames, files)) if pixels is None else pixels
        self._episodes: list[tuple[Path, str]] = []
        self.lengths, self._tasks = [], dict[Path, str]()
        layouts = {}
        for file in files:
            with reading(file), h5py.File(file) as opened:
                names = [name for name in opened if name.startswith("traj_")]
                if not names or not (layout := _layout(opened[names[0]], columns, pixels, file)):
                    continue
                self._tasks[file], self.controller = _task_and_controller(file)
                layouts[file] = layout, self.controller
                self._columns = {key: list(parts) for key, parts in layout.items()}
                self.state_names = [name for part, shape in layout["state"].items() for name in _names(part, shape)]
                for name in sorted(names, key=lambda name: (len(name), name)):
                    if length := len(opened[name][self._columns["action"][0]]):
                        self._episodes.append((file, name))
                        self.lengths.append(length)
        _check_alike(layouts, files, pixels)
        tasks = set(self._tasks.values())
        if len(tasks) > 1 and not pixels and all(file.with_suffix(".json").exists() for file in self._tasks):
            raise UserError(
                f"env.id holds the tasks {' and '.join(sorted(tasks))}, which a state does not tell apart. Name the "
                "files of one task, or set env.pixels=true, which gives each task's name as its instruction."
            )
        self.task = tasks.pop() if len(tasks) == 1 else None

    def recorded_numbers(self, episode: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an episode's actions and states. The observation after its last action is left out."""
        (file, name), length = self._episodes[episode], self.lengths[episode]
        with reading(file), h5py.File(file) as opened:
            actions, states = (
                joined([opened[name][part][:length] for part in self._columns[key]]) for key in ("action", "state")
            )
            return checked(actions, states, f"{file}: {name}")

    def look(self, episode: int, step: int) -> dict[str, Any]:
        """Return a step's frames. The files hold no instruction, but among several tasks each gives its name."""
        file, name = self._episodes[episode]
        cameras = {key: parts[0] for key, parts in self._columns.items() if key.endswith("image")}
        with reading(file), h5py.File(file) as opened:
            frames = {key: opened[name][camera][step] for key, camera in cameras.items()}
        return frames | ({} if self.task else {"instruction": self._tasks[file]})


def _has_frames(file: Path) -> bool:
    with reading(file), h5py.File(file) as opened:
        first: Any = next((opened[name] for name in opened if name.startswith("traj_")), {})
        return any(path.endswith("/rgb") for path, _ in _arrays(first))


def _arrays(node: Any, path: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the path of each array under a group, and the shape of its rows, in the order of their writing."""
    if isinstance(node, h5py.Dataset):
        yield path, node.shape[1:]
        return
    for name, inner in node.items():
        yield from _arrays(inner, f"{path}/{name}".removeprefix("/"))


def _layout(episode: Any, columns: Columns, pixels: bool, file: Path) -> dict[str, dict[str, tuple]] | None:
    """Return the arrays behind each key, with the shapes of their rows. Return None if it lacks the observations."""
    offered = dict(_arrays(episode))
    sensors = [path.split("/")[2] for path in offered if path.startswith("obs/sensor_data/") and path.endswith("/rgb")]
    readings = [path for path in offered if path.startswith(("obs/agent/", "obs/extra/"))]
    whole_state = [path for path in offered if path in ("obs", "obs/state")]
    usual = {
        "action": [path for path in offered if path.partition("/")[0] == "actions"],
        "state": whole_state or (readings if pixels or not sensors else []),  # With cameras, those lack the objects.
    }
    if pixels and sensors:
        usual |= {key: [f"obs/sensor_data/{sensor}/rgb"] for key, sensor in main_and_wrist(sensors).items()}
    if not any(path.startswith("obs") for path in offered):
        return None
    check_columns(columns, list(offered), file)
    chosen = usual | dict(columns)
    if not chosen.get("image" if pixels else "state"):
        return None
    return {key: {path: offered[path] for path in paths} for key, paths in chosen.items()}


def _task_and_controller(file: Path) -> tuple[str, str | None]:
    """Read the JSON file beside this one. Without it, the task goes by the file's name."""
    beside = file.with_suffix(".json")
    with reading(beside):
        about = json.loads(beside.read_bytes()) if beside.exists() else {}
        first_episode: dict[str, Any] = next(iter(about.get("episodes", ())), {})
        return (about.get("env_info") or {}).get("env_id", file.stem), first_episode.get("control_mode")


def _names(path: str, shape: tuple[int, ...]) -> list[str]:
    name = "state" if path == "obs" else path.removeprefix("obs/").replace("/", ".")
    return numbered(name, int(np.prod(shape)))


def _check_alike(layouts: dict[Path, Any], files: Sequence[Path], pixels: bool) -> None:
    if not layouts:
        raise UserError(
            f"{files[0]} has no {'frames' if pixels else 'state'}, which env.pixels={str(pixels).lower()} needs. "
            f"ManiSkill adds them with `python -m mani_skill.trajectory.replay_trajectory --traj-path {files[0]} "
            f"--obs-mode {'rgb' if pixels else 'state'} --use-env-states --save-traj`. That writes a new file beside "
            "this one, so set env.id to their folder."
        )
    first, *others = layouts
    if other := next((file for file in others if layouts[file] != layouts[first]), None):
        raise UserError(
            f"{first} and {other} have different observations or controllers. Set env.id to one of them, or to a "
            "folder of files that are alike."
        )
