"""Recorded demonstrations as an environment: LeRobot's data sets, and robomimic's and ManiSkill's HDF5 files."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from triga_envs.actions import ActionRange
from triga_envs.adapters.demonstrations.recording import Recording, reading
from triga_envs.adapters.demonstrations.replay import Replay
from triga_envs.errors import UserError, not_installed
from triga_envs.simulator import Simulator

ColumnNames = tuple[tuple[str, str | tuple[str, ...]], ...]
"""Pairs of an observation's key, or `action`, and the data set's name for it. Several names are laid end to end."""
Bounds = tuple[ActionRange, ...]
"""The range of each number of an action, in place of any that the data set notes."""


def hashable(columns: Mapping[str, str | Sequence[str]]) -> ColumnNames:
    return tuple((key, names if isinstance(names, str) else tuple(names)) for key, names in columns.items())


def make(
    path: str,
    columns: Mapping[str, str | Sequence[str]],
    chunk: int,
    *,
    pixels: bool | None = None,
    held_out: float = 0.0,
    bounds: Bounds = (),
    scene_state: bool = True,
) -> Simulator:
    recording = read(path, hashable(columns), pixels, bounds, scene_state)
    return Replay(recording, recording.task or Path(path).name, chunk, held_out)


@cache
def read(
    path: str, chosen: ColumnNames, pixels: bool | None = None, bounds: Bounds = (), scene_state: bool = True
) -> Recording:
    """Open a LeRobot data set, or some HDF5 files. With `pixels` they must have frames, and unset, any are read."""
    recording = _open(path, chosen, pixels, scene_state)
    if bounds and any(recording.lengths):
        if len(bounds) != (size := recording.recorded_numbers(0)[0].shape[1]):
            raise UserError(f"env.action_low has {len(bounds)} numbers, and an action of {path} has {size}.")
        recording.action_ranges = bounds
    return recording


def _open(path: str, chosen: ColumnNames, pixels: bool | None, scene_state: bool) -> Recording:
    place = Path(path).expanduser()
    columns = {key: [names] if isinstance(names, str) else list(names) for key, names in chosen}
    try:
        if (place / "meta/info.json").is_file():
            from triga_envs.adapters.demonstrations.lerobot import LeRobot

            return LeRobot(place, columns, pixels, scene_state)
        if files := [place] if place.is_file() else sorted([*place.rglob("*.hdf5"), *place.rglob("*.h5")]):
            import h5py

            from triga_envs.adapters.demonstrations.hdf5 import Hdf5
            from triga_envs.adapters.demonstrations.maniskill import ManiSkillTrajectories

            with reading(files[0]), h5py.File(files[0]) as first:
                is_maniskills = any(name.startswith("traj_") for name in first)
            return (ManiSkillTrajectories if is_maniskills else Hdf5)(files, columns, pixels)
    except ModuleNotFoundError as error:
        raise not_installed(f"{error.name}, which reads {path},", str(error.name)) from None
    raise UserError(f"{path} has neither a LeRobot data set's meta/info.json nor any .hdf5 or .h5 file.")
