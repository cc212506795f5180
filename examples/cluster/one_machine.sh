#!/usr/bin/env bash
# usage: bash examples/cluster/one_machine.sh [key=value ...]
# Two trainer ranks, an engine and an env worker on this machine. Triga starts and stops its own Ray.
# With GPUs, add for example placement.trainer=0-3 placement.engine=4-7.
set -euo pipefail
settings=(arithmetic_grpo_smollm placement=disaggregated placement.trainer=cpu:2 run.max_lag=1 "$@")
triga plan "${settings[@]}"
exec triga train "${settings[@]}"
