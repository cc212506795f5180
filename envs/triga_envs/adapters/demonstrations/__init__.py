"""Recorded demonstrations as an environment: LeRobot's data sets and LIBERO's HDF5 files."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from triga_envs.adapters.demonstrations.recording import Recording, Replay
from triga_envs.errors import UserError, not_installed
from triga_envs.simulator import Simulator


def make(path: str, columns: Mapping[str, str], chunk: int) -> Simulator:
    return Replay(read(path, tuple(columns.items())), Path(path).name, chunk)


@cache
def read(path: str, columns: tuple[tuple[str, str], ...]) -> Recording:
    """Open a LeRobot data set, or some HDF5 files.

    `columns` pairs an observation's key, or `action`, with the data set's name for it.
    """
    place = Path(path).expanduser()
    try:
        if (place / "meta/info.json").is_file():
            from triga_envs.adapters.demonstrations.lerobot import LeRobot

            return LeRobot(place, dict(columns))
        hdf5 = [place] if place.is_file() else sorted([*place.rglob("*.hdf5"), *place.rglob("*.h5")])
        if hdf5:
            from triga_envs.adapters.demonstrations.hdf5 import Hdf5

            return Hdf5(hdf5, dict(columns))
    except ModuleNotFoundError as error:
        raise not_installed(f"{error.name}, which reads {path},", str(error.name)) from None
    raise UserError(f"env.id={path} has neither a LeRobot data set's meta/info.json nor any .hdf5 file.")
