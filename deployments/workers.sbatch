#!/usr/bin/env bash
# One Prefect worker for each GPU. With latentmill's environment active and PREFECT_API_URL set:
#     sbatch --ntasks=8 deployments/workers.sbatch gpu-a
#SBATCH --job-name=latentmill
#SBATCH --ntasks=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=12:00:00
set -euo pipefail
export POOL="${1:?Name the work pool}"
: "${PREFECT_API_URL:?Set PREFECT_API_URL}"

# Slurm shows each task only its own GPU. The quotes leave the variables for each task to fill in.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=0 bash -c \
    'exec prefect worker start --pool "$POOL" --limit 1 --name "slurm-$SLURM_JOB_ID-$SLURM_PROCID"'
