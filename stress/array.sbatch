#!/usr/bin/env bash
# Runs `temper stress` as a Slurm job array, with one shard for each task:
#
#   sbatch --array=1-16 --exclusive --gres=gpu:8 --time=8:30:00 \
#     stress/array.sbatch --time 8h --out /shared/night
#
# All that follows this file's name goes to `temper stress`. The program is $TEMPER, or else the one
# on PATH. A task that is requeued or submitted again resumes its shard. To submit only some of them
# again, set the total shard count: TEMPER_SHARDS=16 sbatch --array=3,7 ...
#
#SBATCH --job-name=temper-stress
#SBATCH --output=temper-stress-%A-%a.log
#SBATCH --open-mode=append
#SBATCH --requeue
set -euo pipefail

task=${SLURM_ARRAY_TASK_ID:?submit this file with sbatch --array=1-N}
exec "${TEMPER:-temper}" stress --shard "$task/${TEMPER_SHARDS:-$SLURM_ARRAY_TASK_COUNT}" "$@"
