#!/usr/bin/env bash
# usage: bash tests/run.sh [learn|simulators|vla|cluster|gpu] [pytest options]
#
# Installs what is missing, then lints, type-checks and tests.
#   learn        instead trains the small recipes in full, and checks what they reach
#   simulators   instead runs every LIBERO and MetaWorld task, and watches their memory
#   vla          instead has each published VLA's tiny checkpoint learn, run its recipes and serve openpi's client
#   cluster      instead tries every way to start and to fail on Ray
#   gpu          instead checks every CUDA path on the GPUs that are present, and fails if there are none
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

suite=default
if [[ $# -gt 0 && $1 != -* ]]; then suite=$1; shift; fi
[[ $suite =~ ^(default|learn|simulators|vla|cluster|gpu)$ ]] ||
  { echo "error: there is no suite $suite. Choose from: default, learn, simulators, vla, cluster, gpu." >&2; exit 2; }

bash requirements/install.sh embodied --dev
PATH=$PWD/.venv/bin:$PATH
python tests/fetch_models.py
python tests/fetch_assets.py

if [[ $suite != default ]]; then exec pytest -m "$suite" "$@"; fi
ruff check .
ruff format --check .
mypy
lint-imports
pytest "$@"
