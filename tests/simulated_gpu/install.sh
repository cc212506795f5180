#!/usr/bin/env bash
# Makes .venv-simulated_gpu, with Triga and PyPI's CUDA build of torch, which takes 5 GB. It needs no driver.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
source requirements/venv.sh
need_uv
uv venv --quiet --allow-existing --python 3.11 .venv-simulated_gpu
uv pip install --quiet --python .venv-simulated_gpu/bin/python --compile-bytecode --constraints requirements/constraints.txt \
  --editable . torch==2.13.0 gymnasium hypothesis opencv-python-headless pytest pytest-xdist sentencepiece
.venv-simulated_gpu/bin/python tests/fetch_models.py
