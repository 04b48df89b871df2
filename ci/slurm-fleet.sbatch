#!/usr/bin/env bash
# Trains one model on every GPU, and names those that disagree. Submit it from a folder that all nodes share:
#   sbatch --nodes 16 ci/slurm-fleet.sbatch [FLAGS OF samerun train]
#SBATCH --job-name=samerun
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=00:30:00
set -uo pipefail

logs=samerun-$SLURM_JOB_ID
mkdir "$logs" || exit 2
[ $# -gt 0 ] || set -- --model gpt2-small --device cuda --num-steps 500

# A task that fails must not stop the others.
srun --kill-on-bad-exit=0 --wait=0 --label samerun train "$@" --generate-log "$logs/run.jsonl"
trained=$?
samerun vote "$logs" --expect "$SLURM_NTASKS" --html "$logs.html" --junit "$logs.xml" || exit

# A task can fail after its log is whole.
if [ $trained -ne 0 ]; then
  echo "The logs agree, but a task failed: its error is above, after its rank." >&2
  exit 2
fi
