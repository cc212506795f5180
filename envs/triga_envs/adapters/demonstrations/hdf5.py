"""LIBERO's HDF5 demonstrations, as published and as OpenVLA regenerates them: a file for each task."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from triga_envs.adapters.demonstrations.recording import Columns, Recording, check_columns, checked, joined, reading
from triga_envs.errors import UserError

_CAMERAS = {"image": "obs/agentview_rgb", "wrist_image": "obs/eye_in_hand_rgb"}
_STATE = ("obs/ee_states", "obs/gripper_states")


class Hdf5(Recording):
    upside_down = True

    def __init__(self, files: Sequence[Path], columns: Columns) -> None:
        self._action = columns.get("action", ["actions"])
        self._episodes: list[tuple[Path, str, str]] = []
        self.lengths, offered = [], list[str]()
        for file in files:
            with reading(file), h5py.File(file) as opened:
                if "data" not in opened:
                    raise UserError(
                        f"{file} has no group `data`, nor any `traj_N`, so it is neither LIBERO's nor ManiSkill's."
                    )
                for name, demo in opened["data"].items():
                    if not offered:
                        demo.visit(offered.append)
                        check_columns({"action": self._action, **columns}, offered, file)
                    if length := len(demo[self._action[0]]):
                        self._episodes.append((file, name, _instruction(file, opened["data"].attrs)))
                        self.lengths.append(length)
        named = {key: names[0] for key, names in columns.items() if key.endswith("image")}
        self._cameras = {key: name for key, name in _CAMERAS.items() if name in offered} | named
        self._state = columns.get("state") or [name for name in _STATE if name in offered]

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
        return frames | {"instruction": instruction}


def _instruction(file: Path, attributes: Mapping[str, Any]) -> str:
    """Return an HDF5 file's instruction, from its `problem_info` attribute or else from its name.

    `KITCHEN_SCENE3_turn_on_the_stove_demo.hdf5` gives "turn on the stove".
    """
    if "problem_info" in attributes:
        return "".join(json.loads(attributes["problem_info"])["language_instruction"]).strip('"')
    return re.sub(r"^.*SCENE\d+_|_demo$", "", file.stem).replace("_", " ")
