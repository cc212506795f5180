#!/usr/bin/env bash
# usage: bash benchmarks/run.sh [NAME ...] [--device cpu|cuda] [--rounds N] [--gsm8k SOURCE]
#        bash benchmarks/run.sh gpu [NAME ...] [--tiny] [--set KEY=VALUE ...] [--limit SECONDS] [--logs DIR]
#        bash benchmarks/run.sh gpu_counts [MODEL ...] [--card NAME] [--set KEY=VALUE ...]
#
# Installs Triga, and its peers in .venv-peers, then compares them. Each form lists its names with --help.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if [[ ${1:-} == gpu_counts ]]; then
  bash tests/simulated_gpu/install.sh
  exec .venv-simulated_gpu/bin/python benchmarks/gpu_counts.py "${@:2}"
fi
bash requirements/install.sh embodied --no-doctor
source requirements/venv.sh
make_venv .venv-peers trl==1.20.0 stable-baselines3==2.9.2 mani-skill transformers peft gymnasium
unset PYTHONDONTWRITEBYTECODE
if [[ ${1:-} == gpu ]]; then
  PYTHONPATH=$PWD/benchmarks${PYTHONPATH:+:$PYTHONPATH} exec .venv/bin/python -m gpu "${@:2}"
fi
exec .venv/bin/python benchmarks/compare.py "$@"
