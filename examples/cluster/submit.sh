#!/usr/bin/env bash
# usage: RAY_API_SERVER_ADDRESS=http://HEAD:8265 bash examples/cluster/submit.sh RECIPE run.dir=/SHARED/RUN [key=value ...]
# Trains on an existing Ray cluster that has Triga installed. The current folder goes with the job.
# On one of the cluster's own nodes, this is enough: RAY_ADDRESS=auto triga train RECIPE ...
set -euo pipefail
exec ray job submit --working-dir . -- triga train "$@"
