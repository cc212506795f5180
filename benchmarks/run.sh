#!/usr/bin/env bash
# usage: bash benchmarks/run.sh [NAME ...] [--device cpu|cuda] [--rounds N] [--gsm8k SOURCE]
#        bash benchmarks/run.sh gpu [NAME ...] [--tiny] [--set KEY=VALUE ...] [--limit SECONDS] [--logs DIR]
#
# Installs Triga, and its peers in .venv-peers, then compares them. Either form lists its names with --help.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash requirements/install.sh embodied --no-doctor
source requirements/venv.sh
make_venv .venv-peers trl==1.20.0 stable-baselines3==2.9.2 mani-skill transformers peft gymnasium
unset PYTHONDONTWRITEBYTECODE
if [[ ${1:-} == gpu ]]; then
  PYTHONPATH=$PWD/benchmarks${PYTHONPATH:+:$PYTHONPATH} exec .venv/bin/python -m gpu "${@:2}"
fi
exec .venv/bin/python benchmarks/compare.py "$@"
