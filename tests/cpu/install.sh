#!/usr/bin/env bash
# usage: bash tests/cpu/install.sh vllm|sglang|megatron PYTHON
#
# Installs a back end so that it runs without a GPU, for the tests. All three are published for CUDA alone.
set -euo pipefail
engine=$1 python=$2
install=(uv pip install --quiet --python "$python" --constraints requirements/constraints.txt)
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')

{ [[ ${PIP_FIND_LINKS:-} ]] && "${install[@]}" --no-deps --no-index --find-links "$PIP_FIND_LINKS" torch==2.13.0; } ||
  "${install[@]}" --no-deps --torch-backend cpu torch==2.13.0

if [[ $engine == vllm ]]; then
  source=$(mktemp -d)
  trap 'rm -rf "$source"' EXIT
  # pip and uv cannot fetch a source archive without building it.
  archive=d5/df/5471312c76e335eaa2b8333e87ea39f0d37bfe24f10a582620e34ff12e33/vllm-0.32.0.tar.gz
  curl --fail --silent --show-error --location --output "$source/archive" "https://files.pythonhosted.org/packages/$archive"
  sha256sum --check --quiet <<< "d2c957d5eee3d0985012151315ddc62cbe0cd368fc96a5fc3510438d9dddf2ad $source/archive"
  tar --extract --file "$source/archive" --directory "$source" --strip-components 1
  "${install[@]}" --no-deps --reinstall vllm
  bash tests/cpu/vllm_kernels.sh "$python" "$source"
  # The stand-in for one Triton kernel takes two arguments that its caller does not give.
  sed -i '1,/^def _ensure_int64/ { /^    block_size: int,$/d; /BLOCKS_PER_KV_BLOCK/d; s/\bblock_size\b/KV_CACHE_BLOCK_SIZE/ }' \
    "$site/vllm/utils/cpu_triton_utils.py"
  needs=$source/requirements/common.txt
else
  "${install[@]}" --no-deps sglang torchvision==0.28.0
  printf '%s\nimport sglang_shim\n' "$PWD/tests/cpu" > "$site/sglang_shim.pth"
  needs=tests/cpu/sglang.txt
fi
"${install[@]}" --requirements "$needs" --requirements pyproject.toml --editable ".[verl]" hypothesis pytest
if [[ $engine == megatron ]]; then
  "${install[@]}" megatron-core
  printf 'import megatron_shim\n' >> "$site/sglang_shim.pth"
fi
# xgrammar brings Triton, which vLLM would then use in any worker whose CUDA_VISIBLE_DEVICES is empty.
[[ $engine != vllm ]] || uv pip uninstall --quiet --python "$python" triton
