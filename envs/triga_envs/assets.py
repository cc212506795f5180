"""Simulators' assets: `python -m triga_envs.assets [--fetch SIMULATOR ...] [FOLDER]`.

They are kept in one folder, which can be shared or mounted, and are linked from where each simulator looks.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from triga_envs import machine
from triga_envs.adapters import maniskill
from triga_envs.adapters.libero import pro
from triga_envs.errors import first_line

PLACES = {"libero": ".cache/libero/assets", "libero_pro": pro.PLACE, "maniskill": ".maniskill", "sapien": ".sapien"}
"""Each part of the folder, and where its simulator looks for it under the home folder. SAPIEN's holds PhysX's GPU
library."""
_BRIDGE = ("bridge_v2_real2sim", "widowx250s")
"""The assets that the shipped ManiSkill recipes need."""


def fetch(simulator: str, folder: Path) -> None:
    """Download a simulator's assets.

    A part gets its name only once it is whole. A download that was cut short goes on where it stopped.
    """
    part, partial = folder / simulator, folder / f".{simulator}.partial"
    if simulator == "sapien":
        maniskill.fetch_physx(part)
    if part.exists():
        return
    if simulator == "libero":
        from huggingface_hub import HfApi, snapshot_download

        HfApi().repo_info("lerobot/libero-assets", repo_type="dataset")  # or a partial folder would pass as whole
        snapshot_download("lerobot/libero-assets", repo_type="dataset", local_dir=partial)
    if simulator == "libero_pro":
        pro.install(partial)
    for group in _BRIDGE if simulator == "maniskill" else ():
        command = [sys.executable, "-m", "mani_skill.utils.download_asset", "--non-interactive", group]
        subprocess.run(command, env=os.environ | {"MS_ASSET_DIR": str(partial)}, stdin=subprocess.DEVNULL, check=True)
    partial.rename(part)


def link(folder: Path) -> Iterator[str]:
    """Link a folder of assets to where its simulator looks, and say what was done.

    Links and empty folders are replaced, and files never.
    """
    for name in (name for name in PLACES if (folder / name).is_dir()):
        part, place = (folder / name).resolve(), Path.home() / PLACES[name]
        if place.resolve() != part:
            if place.is_symlink():
                place.unlink()
            elif place.is_dir() and not any(place.iterdir()):
                place.rmdir()
            elif place.exists():
                yield f"{place} already holds files, and is left as it is. Move it away to use {part}."
                continue
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(part)
        yield f"{place} -> {part}"


def main() -> int:
    parser = argparse.ArgumentParser("link_assets", description="Link assets to where the simulators look.")
    usual = os.environ.get("TRIGA_ASSETS") or machine.cache_folder() / "assets"
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path(usual),
        help=f"with libero/, libero_pro/, maniskill/ or sapien/. Default: $TRIGA_ASSETS, now {usual}",
    )
    parser.add_argument("--fetch", action="append", default=[], choices=list(PLACES), help="download first")
    options, status = parser.parse_args(), 0
    for simulator in options.fetch:
        try:
            fetch(simulator, options.folder)
        except Exception as error:  # a network fails in many ways
            reason, status = first_line(error), 1
            print(f"error: the assets of {simulator} could not be fetched: {reason}", file=sys.stderr)
    if done := list(link(options.folder)):
        print("\n".join(done))
    elif not options.fetch:
        print(f"error: {options.folder} has none of: {', '.join(PLACES)}. Add --fetch libero.", file=sys.stderr)
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main())
