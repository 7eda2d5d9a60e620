#!/bin/bash
# Extract as 32 independent tasks. Submit it again to compute the missing shards.
#
#   sbatch examples/extract.sbatch coco/train2017 --cache /scratch/coco
#
#SBATCH --job-name=attncache-extract
#SBATCH --array=0-31
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# To rerun only some tasks with --array, set PARTS to the original count.
exec attncache extract "$@" --part "$SLURM_ARRAY_TASK_ID/${PARTS:-$SLURM_ARRAY_TASK_COUNT}"
