#!/usr/bin/env bash
# scripts/tables/run as a Slurm array, with the same arguments. Submit it from the checkout, after
# `scripts/flowgen download MODEL` on a machine with a network. The array must count from 0.
#SBATCH --job-name=flowgen
#SBATCH --array=0-15
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=2-00:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=flowgen-%A-%a.log
exec scripts/tables/run "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
