"""LIBERO's HDF5 demonstrations, as published and as OpenVLA regenerates them: a file for each task."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from triga_envs.adapters.demonstrations.recording import Recording, check_columns, checked, reading
from triga_envs.errors import UserError

_CAMERAS = {"image": "obs/agentview_rgb", "wrist_image": "obs/eye_in_hand_rgb"}
_STATE = ("obs/ee_states", "obs/gripper_states")


class Hdf5(Recording):
    upside_down = True

    def __init__(self, files: Sequence[Path], columns: Mapping[str, str]) -> None:
        self._action = columns.get("action", "actions")
        self._episodes: list[tuple[Path, str, str]] = []
        self.lengths, offered = [], list[str]()
        for file in files:
            with reading(file), h5py.File(file) as opened:
                if "data" not in opened:
                    raise UserError(f"{file} has no group `data`, so it is not in LIBERO's layout.")
                for name, demo in opened["data"].items():
                    if not offered:
                        demo.visit(offered.append)
                        check_columns({"action": self._action, **columns}, offered, file)
                    if length := len(demo[self._action]):
                        self._episodes.append((file, name, _instruction(file, opened["data"].attrs)))
                        self.lengths.append(length)
        named = {key: name for key, name in columns.items() if key.endswith("image")}
        self._cameras = {key: name for key, name in _CAMERAS.items() if name in offered} | named
        self._state = [columns["state"]] if "state" in columns else [name for name in _STATE if name in offered]

    def numbers(self, episode: int) -> tuple[np.ndarray, np.ndarray]:
        file, name, _ = self._episodes[episode]
        with reading(file), h5py.File(file) as opened:
            demo = opened["data"][name]
            states = np.hstack([demo[part] for part in self._state]) if self._state else None
            return checked(demo[self._action][:], states, f"{file}: {name}")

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
