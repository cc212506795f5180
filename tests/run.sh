#!/usr/bin/env bash
# usage: bash tests/run.sh [learn] [pytest options]
#
# Installs what is missing, then lints, type-checks and tests.
#   learn   instead trains the small recipes in full, and checks what they reach
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

suite=default
if [[ $# -gt 0 && $1 != -* ]]; then suite=$1; shift; fi
[[ $suite == default || $suite == learn ]] || { echo "error: there is no suite $suite. Choose from: default, learn." >&2; exit 2; }

bash requirements/install.sh embodied --dev
PATH=$PWD/.venv/bin:$PATH
python tests/fetch_models.py

if [[ $suite == learn ]]; then exec pytest -m learn "$@"; fi
ruff check .
ruff format --check .
mypy
lint-imports
pytest "$@"
