#!/usr/bin/env bash
# scripts/tables/run as a Slurm array, with the same arguments. Submit it from the checkout, after
# `scripts/flowgen download MODEL` on a machine with a network. Any of the 16 shards may be
# submitted again alone, as with --array=3,7.
#SBATCH --job-name=flowgen
#SBATCH --array=0-15
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=2-00:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=flowgen-%A-%a.log
export FLOWGEN=${FLOWGEN:-.venv/bin/flowgen}  # scripts/flowgen might install, in 16 tasks at once
exec scripts/tables/run "$@" --shard "$SLURM_ARRAY_TASK_ID/16"
