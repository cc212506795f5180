#!/usr/bin/env bash
# usage: bash examples/quickstart.sh [key=value ...]
# Installs what is missing, then trains a small VLA from pixels, on one device.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/requirements/install.sh" embodied --no-doctor
exec "$root/.venv/bin/python" "$root/examples/embodied/train.py" placement=single "$@"
