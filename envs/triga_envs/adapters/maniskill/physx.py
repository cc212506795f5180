"""PhysX's GPU library, which SAPIEN does not ship.

SAPIEN would download it in every worker at once, and unpack it where the others are already loading it.
"""

import fcntl
import platform
import tempfile
from contextlib import suppress
from http.client import HTTPException
from io import BytesIO
from pathlib import Path
from urllib.request import urlopen
from zipfile import BadZipFile, ZipFile

from triga_envs.errors import UserError

RELEASES = "https://github.com/sapien-sim/physx-precompiled/releases/download"
LIBRARY = "libPhysXGpu_64.so"
_SILENCE_S = 30


class NoPhysX(UserError):
    """The error for a GPU library of PhysX's that cannot be fetched or loaded."""


def fetch(sapien_home: Path, version: str) -> None:
    """Put the library where SAPIEN looks under its folder. One process downloads it, and the others wait."""
    folder = sapien_home / "physx" / version
    if (folder / LIBRARY).exists():
        return
    url = f"{RELEASES}/{version}/{'linux-aarch64-so' if platform.machine() == 'aarch64' else 'linux-so'}.zip"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("wb") as lock:
            with suppress(OSError):  # A network file system may have no locks. The rename is safe without one.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / LIBRARY).exists():
                _download(url, folder)
    except (OSError, HTTPException, BadZipFile, KeyError) as error:
        raise NoPhysX(
            f"PhysX's GPU library could not be fetched ({error}). Run `link_assets --fetch sapien` where GitHub can be "
            f"reached, or unzip {url} in {folder}."
        ) from None


def _download(url: str, folder: Path) -> None:
    with urlopen(url, timeout=_SILENCE_S) as reply, tempfile.TemporaryDirectory(dir=folder) as scratch:
        unpacked = ZipFile(BytesIO(reply.read())).extract(LIBRARY, scratch)
        Path(unpacked).replace(folder / LIBRARY)


def enable() -> None:
    """Fetch the library if need be, and load it into this process."""
    import sapien

    home, version = Path.home() / ".sapien", sapien.physx.version()
    fetch(home, version)
    try:
        sapien.physx.enable_gpu()
    except (OSError, RuntimeError) as error:
        raise NoPhysX(
            f"PhysX's GPU library could not be loaded ({error}). It needs the driver's libcuda.so. If it is damaged, "
            f"remove {home / 'physx' / version}."
        ) from None
