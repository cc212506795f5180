#!/usr/bin/env bash
# usage: bash tests/run.sh [slow|learn|simulators|vla|lerobot|tuned|cluster|vllm|sglang|megatron|release|simulated_gpu|gpu] [pytest options]
#
# Installs what is missing, then lints, type-checks and tests.
#   slow         instead runs the longer tests: faults, resuming, real simulators, Ray, and the manual's commands
#   learn        instead trains the small recipes in full, and checks what they reach
#   simulators   instead runs every LIBERO and MetaWorld task, and watches their memory
#   vla          instead has each published VLA's tiny checkpoint learn, run its recipes and serve openpi's client
#   lerobot      instead installs LeRobot in a venv of its own, and exchanges checkpoints and data sets with it
#   tuned        instead holds every policy's compiled path to its plain one, with the real compiler
#   cluster      instead tries every way to start and to fail on Ray
#   vllm, sglang instead installs that engine in a venv of its own, and checks its log-probs, its runs and its learning
#   megatron     instead installs megatron-core and SGLang in one venv, and checks each layout against the torch trainer
#   release      instead installs in every way, builds the manual, opens the report in Chromium, and injects more faults
#   simulated_gpu  instead installs CUDA's torch in a venv of its own, and runs the CUDA branches on three simulated cards
#   gpu          instead checks every CUDA path on the GPUs that are present, and fails if there are none
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

suite=default
if [[ $# -gt 0 && $1 != -* ]]; then suite=$1; shift; fi
[[ $suite =~ ^(default|slow|learn|simulators|vla|lerobot|tuned|cluster|vllm|sglang|megatron|release|simulated_gpu|gpu)$ ]] ||
  { echo "error: there is no suite $suite. Choose from: default, slow, learn, simulators, vla, lerobot, tuned, cluster, vllm, sglang, megatron, release, simulated_gpu, gpu." >&2; exit 2; }

if [[ $suite =~ ^(vllm|sglang|megatron)$ ]]; then
  bash tests/install_engine.sh "$suite"
  unset PYTHONDONTWRITEBYTECODE # each of an engine's processes would compile thousands of modules again
  ".venv-$suite/bin/python" tests/fetch_models.py
  exec ".venv-$suite/bin/pytest" -m "$suite" tests/reasoning/back_ends "$@"
fi

if [[ $suite == simulated_gpu ]]; then
  bash tests/simulated_gpu/install.sh
  OMP_NUM_THREADS=1 exec .venv-simulated_gpu/bin/pytest -m simulated_gpu --numprocesses 2 tests/simulated_gpu "$@"
fi

bash requirements/install.sh embodied --dev --no-doctor
PATH=$PWD/.venv/bin:$PATH
python tests/fetch_models.py
python tests/fetch_assets.py

[[ $suite != gpu ]] || { source requirements/venv.sh; make_venv .venv --editable '.[megatron]'; }
if [[ $suite == lerobot ]]; then
  source requirements/venv.sh
  need_uv
  # PYENV_VERSION lets uv find a Python 3.12 that pyenv holds.
  PYENV_VERSION=3.12 uv venv --quiet --allow-existing --python 3.12 .venv-lerobot
  uv pip install --quiet --python .venv-lerobot/bin/python 'lerobot[smolvla,pi,dataset]==0.6.1' sentencepiece protobuf
fi
[[ ! $suite =~ ^(vla|lerobot)$ ]] || python tests/fetch_models.py --smolvlm2
[[ $suite != simulators ]] || link_assets --fetch libero_pro
in_parallel=(--numprocesses 2 --dist loadfile)
if [[ $suite == slow ]]; then
  OMP_WAIT_POLICY=passive exec pytest -m "slow and not (tuned or simulators or vla or cluster)" "${in_parallel[@]}" "$@"
fi
if [[ $suite != default ]]; then exec pytest -m "$suite" "$@"; fi
ruff check .
ruff format --check .
shellcheck --external-sources .ci/run switch_env {benchmarks,examples,examples/cluster,requirements,tests,tests/cpu,tests/simulated_gpu}/*.sh
mypy
lint-imports
OMP_WAIT_POLICY=passive pytest "${in_parallel[@]}" "$@"
