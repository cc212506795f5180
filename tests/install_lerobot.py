"""Makes .venv-lerobot, with LeRobot on conda-forge's torch. PyPI's build of LeRobot's torch brings 3 GB of CUDA.

usage: python tests/install_lerobot.py, with uv on the path. It is safe to run again.
"""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

from rattler import VirtualPackage, install, solve

PREFIX = Path(__file__).resolve().parents[1] / ".venv-lerobot"
FROM_CONDA = ["python 3.12.*", "pytorch >=2.7,<2.12 cpu_generic*", "torchvision * cpu*"]
FROM_PYPI = ["lerobot[smolvla,pi,groot,training,feetech,metaworld]==0.6.1", "sentencepiece", "protobuf"]
FROM_PYPI += ["msgpack", "websockets"]  # These are for openpi-client.
FROM_PYPI += ["mujoco==3.3.0"]  # LeRobot's MetaWorld fails under MuJoCo 4.


async def main():
    stamp, wanted = PREFIX / "installed", str([FROM_CONDA, FROM_PYPI])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(PREFIX, ignore_errors=True)
    channel = os.environ.get("TRIGA_CONDA_CHANNEL", "conda-forge")
    records = await solve([channel], FROM_CONDA, virtual_packages=VirtualPackage.detect())
    await install(records, PREFIX, show_progress=False)
    python = PREFIX / "bin/python"
    pip_install = ["uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", python]
    subprocess.run([*pip_install, *FROM_PYPI], check=True)
    subprocess.run([*pip_install, "--no-deps", "openpi-client"], check=True)  # It asks for an older NumPy.
    stamp.write_text(wanted)


if __name__ == "__main__":
    asyncio.run(main())
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
