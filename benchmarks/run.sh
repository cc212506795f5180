#!/usr/bin/env bash
# usage: bash benchmarks/run.sh [NAME ...] [--device cpu|cuda] [--rounds N] [--gsm8k SOURCE]
#
# Installs Triga, and its peers in .venv-peers, then compares them. See benchmarks/compare.py --help for the names.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash requirements/install.sh embodied --no-doctor
source requirements/venv.sh
make_venv .venv-peers trl==1.20.0 stable-baselines3==2.9.2 mani-skill transformers gymnasium
unset PYTHONDONTWRITEBYTECODE
exec .venv/bin/python benchmarks/compare.py "$@"
