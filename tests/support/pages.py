"""Running the commands of a page of the manual."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from common import ROOT

WITH_VENV = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def run_page(page, tmp_path, smoke=False):
    script = "".join(re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL))
    script = re.sub(r"(?m)^triga train .*", r"\g<0> smoke=true", script) if smoke else script
    with socket.create_server(("127.0.0.1", 0)) as free:
        script = script.replace("8765", str(free.getsockname()[1]))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    options = {"cwd": tmp_path, "env": os.environ | WITH_VENV, "capture_output": True, "text": True, "timeout": 1800}
    result = subprocess.run(["bash", "-ec", f"trap 'kill $(jobs -p) 2> /dev/null || true' EXIT\n{script}"], **options)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return result.stdout
