"""HDF5 files in robomimic's layout, which MimicGen, RoboCasa and LIBERO share."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from triga_envs.actions import numbered
from triga_envs.adapters import cameras
from triga_envs.adapters.demonstrations.recording import Columns, Recording, check_columns, checked, joined, reading
from triga_envs.errors import UserError

_LIBERO_CAMERA = "obs/agentview_rgb"
_LIBERO_STATE = ("obs/ee_states", "obs/gripper_states")
_ROBOT_STATE = ("eef_pos", "eef_quat", "gripper_qpos")
"""What robomimic's own policies read of each robot. Without frames they also read `obs/object`."""
_MOBILE_STATE = ("base_pos", "base_quat", "base_to_eef_pos", "base_to_eef_quat", "gripper_qpos")
"""The same for RoboCasa, whose robot moves about."""


class Hdf5(Recording):
    """Demonstrations in an HDF5 file of robomimic's layout."""

    def __init__(self, files: Sequence[Path], columns: Columns, pixels: bool | None) -> None:
        self._action = columns.get("action", ["actions"])
        self._episodes: list[tuple[Path, str, str | None]] = []
        self.lengths = []
        for file in files:
            with reading(file), h5py.File(file) as opened:
                if "data" not in opened:
                    raise UserError(
                        f"{file} has no group `data`, nor any `traj_N`, so it is neither robomimic's, LIBERO's nor "
                        "ManiSkill's."
                    )
                for name, demo in opened["data"].items():
                    if not self._episodes:
                        self._choose_columns(file, demo, columns, pixels)
                    if _is_upside_down(demo) != self.upside_down:
                        raise UserError(f"{file} and {files[0]} have their frames different ways up. Use one kind.")
                    if length := len(demo[self._action[0]]):
                        self._episodes.append((file, name, _instruction(file, demo)))
                        self.lengths.append(length)

    def _choose_columns(self, file: Path, demo: h5py.Group, columns: Columns, pixels: bool | None) -> None:
        offered: list[str] = []
        demo.visit(offered.append)
        check_columns({"action": self._action, **columns}, offered, file)
        self.upside_down = _is_upside_down(demo)

        named = {key: names[0] for key, names in columns.items() if key.endswith("image")}
        pictures = [name for name in offered if name.startswith("obs/") and _is_video(demo[name])]
        main = named.get("image") or next((name for name in pictures if "agentview" in name), None)
        roles = cameras.by_name(pictures, main if main in pictures else None)
        self._cameras = {key: name for name, key in roles.items() if name not in named.values()} | named
        self.has_frames = bool(self._cameras) and pixels is not False
        if pixels and not self._cameras:
            raise UserError(f"{file} has no frames. Set env.pixels=false, for a policy that reads only the state.")

        parts = _MOBILE_STATE if all(f"obs/robot0_{part}" in offered for part in _MOBILE_STATE) else _ROBOT_STATE
        robots = [f"obs/robot{robot}_{part}" for robot in range(2) for part in parts]
        usual = [*_LIBERO_STATE, *robots, *(() if self.has_frames else ("obs/object",))]
        self._state = columns.get("state") or [name for name in usual if name in offered]
        if _LIBERO_STATE[0] not in self._state:
            sizes = {name.removeprefix("obs/"): int(np.prod(demo[name].shape[1:])) for name in self._state}
            self.state_names = [each for name, size in sizes.items() for each in numbered(name, size)]

    def recorded_numbers(self, episode: int) -> tuple[np.ndarray, np.ndarray]:
        file, name, _ = self._episodes[episode]
        with reading(file), h5py.File(file) as opened:
            demo = opened["data"][name]
            actions, states = (joined([demo[part] for part in parts]) for parts in (self._action, self._state))
            return checked(actions, states, f"{file}: {name}")

    def look(self, episode: int, step: int) -> dict[str, Any]:
        file, name, instruction = self._episodes[episode]
        with reading(file), h5py.File(file) as opened:
            frames = {key: opened["data"][name][camera][step] for key, camera in self._cameras.items()}
        return frames | ({"instruction": instruction} if instruction else {})


def _is_video(entry: Any) -> bool:
    return isinstance(entry, h5py.Dataset) and entry.dtype == np.uint8 and entry.shape[3:] == (3,)


def _is_upside_down(demo: h5py.Group) -> bool:
    """LIBERO's files say so. Those that OpenVLA regenerates do not, and are known by their camera's name."""
    usual = "opengl" if _LIBERO_CAMERA in demo else "opencv"
    return demo.parent.attrs.get("macros_image_convention", usual) in ("opengl", b"opengl")


def _instruction(file: Path, demo: h5py.Group) -> str | None:
    """Return a demonstration's instruction: RoboCasa's, LIBERO's, or else the name of robomimic's task.

    A LIBERO file with no attributes has it in its name: `KITCHEN_SCENE3_turn_on_the_stove_demo.hdf5` gives "turn on
    the stove".
    """
    about = demo.parent.attrs
    if text := json.loads(demo.attrs.get("ep_meta", "{}")).get("lang"):
        return text
    if "problem_info" in about:
        return "".join(json.loads(about["problem_info"])["language_instruction"]).strip('"')
    if _LIBERO_CAMERA in demo:
        return re.sub(r"^.*SCENE\d+_|_demo$", "", file.stem).replace("_", " ")
    return json.loads(about.get("env_args", "{}")).get("env_name")
