#!/usr/bin/env bash
# usage: bash tests/install_engine.sh vllm|sglang|megatron
#
# Makes .venv-ENGINE, with Triga, the engine and the test runner. Megatron's also holds SGLang. It is safe to run again.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
engine=$1 venv=.venv-$1
source requirements/venv.sh

# The stamp is written last, so an install that was interrupted is finished by the next.
recipe=$(cat pyproject.toml requirements/constraints.txt tests/install_engine.sh tests/cpu/*.{sh,txt} <(pwd) | cksum)
[[ $(cat "$venv/installed" 2> /dev/null) != "$recipe" ]] || exit 0

check_driver "${engine/megatron/sglang}"
need_uv
uv venv --quiet --allow-existing --python 3.11 "$venv"
if [[ $device == cuda ]]; then
  # Without the constraints, for each engine names the torch that its CUDA kernels were built for.
  uv pip install --python "$venv/bin/python" --editable ".[agentic-${engine/megatron/sglang,megatron},verl]" hypothesis pytest
else
  bash tests/cpu/install.sh "$engine" "$PWD/$venv/bin/python"
fi
echo "$recipe" > "$venv/installed"
