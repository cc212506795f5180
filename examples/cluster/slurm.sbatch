#!/usr/bin/env bash
# usage: sbatch examples/cluster/slurm.sbatch RECIPE run.dir=/SHARED/RUN [key=value ...]
# One task on each node. Triga starts the workers, and a requeued job resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
set -euo pipefail
srun --cpu-bind=none triga train "$@"
