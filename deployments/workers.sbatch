#!/usr/bin/env bash
# One Prefect worker for each GPU. With latentmill's environment active and PREFECT_API_URL set:
#     sbatch --ntasks=8 deployments/workers.sbatch gpu-a
#SBATCH --job-name=latentmill
#SBATCH --ntasks=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=12:00:00
#SBATCH --no-kill
set -euo pipefail
export POOL="${1:?Name the work pool}"
: "${PREFECT_API_URL:?Set PREFECT_API_URL}"
# Where Slurm binds no task to its cores, each worker would otherwise start threads for the whole node.
export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"

# A dead worker or node leaves the others running, whatever the site's defaults. In Slurm 22.05, srun does not inherit
# --cpus-per-task. Slurm shows each task only its own GPU. The quotes leave the variables for each task to fill in.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=0 --wait=0 --no-kill --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c \
    'exec prefect worker start --pool "$POOL" --limit 1 --name "slurm-$SLURM_JOB_ID-$SLURM_PROCID"'
