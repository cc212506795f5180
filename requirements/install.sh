#!/usr/bin/env bash
# usage: bash requirements/install.sh embodied|reason [--dev]
#
# Makes .venv in this checkout. It needs no root, and is safe to run again.
#   embodied   everything: language models, the simulators and a software Vulkan driver
#   reason     language models only
#   --dev      also the linters and the test runner
set -euo pipefail

usage() { sed -n '2,7s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"; }
fail() { echo "error: $*" >&2; exit 2; }

target="" extras=()
for argument in "$@"; do
  case $argument in
    embodied | reason) target=$argument ;;
    --dev) extras+=(--extra dev) ;;
    -h | --help) usage; exit ;;
    *) fail "$argument is not an option."$'\n'"$(usage)" ;;
  esac
done
[[ $target ]] || fail "name a target."$'\n'"$(usage)"
[[ $target == reason ]] || extras+=(--extra embodied)

cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=.venv/bin/python
tools=${XDG_CACHE_HOME:-$HOME/.cache}/triga/uv
PATH=$PATH:$tools/bin

# The stamp is written last, so an install that was interrupted is finished by the next.
stamp=.venv/installed-$target-${#extras[@]}
recipe=$(cat pyproject.toml requirements/constraints.txt requirements/install.sh <(pwd) | cksum)

if [[ ! -x $python || $(cat "$stamp" 2> /dev/null) != "$recipe" ]]; then
  if ! command -v uv > /dev/null; then
    echo "Fetching uv into $tools" >&2
    python3 -m pip install --quiet --upgrade --target "$tools" uv 2> /dev/null ||
      curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$tools/bin sh ||
      fail "uv could not be fetched. Install it from https://docs.astral.sh/uv/, then run this again."
  fi
  [[ -x $python ]] || uv venv --quiet --allow-existing --python 3.11 .venv
  install=(uv pip install --python "$python" --compile-bytecode --constraints requirements/constraints.txt)

  # PyPI's torch for Linux is a CUDA build of several GB, so it is the last resort.
  if nvidia-smi -L > /dev/null 2>&1; then
    "${install[@]}" --torch-backend auto torch || echo "PyTorch's index is out of reach. Using PyPI." >&2
  elif [[ ${PIP_FIND_LINKS:-} ]] && "${install[@]}" --no-deps --no-index --find-links "$PIP_FIND_LINKS" torch; then
    : # a local wheel, which pip would have found and uv does not look for
  else
    "${install[@]}" --torch-backend cpu torch || echo "PyTorch's index is out of reach. Using PyPI." >&2
  fi
  "${install[@]}" --quiet --requirements pyproject.toml ${extras[@]+"${extras[@]}"} --editable .
  echo "$recipe" > "$stamp"
  echo "Installed. Run .venv/bin/triga, or activate the venv with: source .venv/bin/activate" >&2
fi

[[ $target == reason || $(uname) != Linux ]] || "$python" -m triga_envs.vulkan
