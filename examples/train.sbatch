#!/bin/bash
# Train with one task per GPU. Two minutes before its time limit, the job checkpoints and requeues.
#
#   sbatch examples/train.sbatch --cache /scratch/coco --source sam --out runs/sam
#   SUBCOMMAND=ablate sbatch examples/train.sbatch --cache /scratch/coco --out /scratch/runs
#
#SBATCH --job-name=attncache-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR WORLD_SIZE=$SLURM_NTASKS
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Without torchrun in between, the signal reaches the ranks and their exit status reaches this script.
# srun does not inherit --cpus-per-task, and would give each rank one core.
srun --wait=60 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec attncache "$@"' - "${SUBCOMMAND:-train}" "$@"
status=$?
if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
