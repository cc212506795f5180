#!/usr/bin/env bash
# usage: bash tests/run.sh [SUITE] [pytest options]
#
# Installs what is missing. Without a SUITE, it then lints, type-checks and tests, in under ten minutes on two cores.
#   quick           lints, and runs the tests of tests/quick.txt, in under two minutes
#   slow            faults, resuming, real simulators, Ray, and the manual's commands. CI runs it too.
#   long            every task of each simulator, each VLA's learning, the real compiler, each way to start Ray and to
#                   install. It takes hours, so name the files that your change touches.
#   learn           trains the small recipes in full, and checks what they reach
#   back_ends NAME  installs vllm, sglang, megatron or lerobot in a venv of its own, and tests against it
#   simulated_gpu   installs CUDA's torch in a venv of its own, and runs the CUDA branches on three simulated cards
#   gpu             checks every CUDA path on the GPUs that are present, and fails if there are none
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

refuse() { echo "error: $*" >&2; exit 2; }

suite=default
if [[ $# -gt 0 && $1 != -* ]]; then suite=$1; shift; fi
[[ $suite =~ ^(default|quick|slow|long|learn|back_ends|simulated_gpu|gpu)$ ]] ||
  refuse "there is no suite $suite. Choose from: quick, slow, long, learn, back_ends NAME, simulated_gpu, gpu."
if [[ $suite == back_ends ]]; then
  [[ ${1-} =~ ^(vllm|sglang|megatron|lerobot)$ ]] || refuse "name a back end: vllm, sglang, megatron or lerobot."
  suite=$1; shift
fi

case $suite in
  vllm | sglang | megatron)
    bash tests/install_engine.sh "$suite"
    unset PYTHONDONTWRITEBYTECODE # each of an engine's processes would compile thousands of modules again
    ".venv-$suite/bin/python" tests/fetch_models.py
    exec ".venv-$suite/bin/pytest" -m "$suite" tests/reasoning/back_ends "$@" ;;
  simulated_gpu)
    bash tests/simulated_gpu/install.sh
    OMP_NUM_THREADS=1 exec .venv-simulated_gpu/bin/pytest -m simulated_gpu --numprocesses 2 tests/simulated_gpu "$@" ;;
esac

bash requirements/install.sh embodied --dev --no-doctor
PATH=$PWD/.venv/bin:$PATH
python tests/fetch_models.py
python tests/fetch_assets.py

in_parallel() { OMP_WAIT_POLICY=passive exec pytest --numprocesses 2 --dist loadfile "$@"; }
lint() {
  ruff check .
  ruff format --check .
}

case $suite in
  quick)
    lint
    in_parallel @tests/quick.txt "$@" ;;
  default)
    lint
    shellcheck --external-sources .ci/run switch_env {benchmarks,examples,examples/cluster,requirements,tests,tests/cpu,tests/simulated_gpu}/*.sh
    mypy
    lint-imports
    in_parallel "$@" ;;
  slow)
    in_parallel -m "slow and not long" "$@" ;;
  long)
    python tests/fetch_models.py --smolvlm2
    link_assets --fetch libero_pro ;;
  lerobot)
    source requirements/venv.sh
    need_uv
    python tests/install_lerobot.py
    python tests/fetch_models.py --smolvlm2 ;;
  gpu)
    source requirements/venv.sh
    make_venv .venv --editable '.[megatron]' ;;
esac
exec pytest -m "$suite" "$@"
