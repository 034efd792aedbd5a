#!/bin/bash
# Lends a Slurm allocation to the fleet: one worker for each of its GPUs, or else for each of its CPUs.
#   fleetrpc token create cluster --role worker --keys h100 > ~/cluster.token && chmod 600 ~/cluster.token
#   sbatch --gpus-per-node=4 --cpus-per-task=32 --time=4:00:00 workers.sbatch \
#       --tracker https://tracker.example:9190 --token-file ~/cluster.token --key h100 --warm-gpu
# Arguments go to `fleetrpc worker`, and override those below. Add --relay if hosts cannot reach the nodes, and
# --count 1 for a single worker with all the CPUs and GPUs. Use --array=1-8 for several allocations.
#
#SBATCH --job-name=fleetrpc
#SBATCH --nodes=1
#SBATCH --ntasks=1
# Five minutes before the time limit, the workers stop offering and let their leases finish.
#SBATCH --signal=B:TERM@300
set -euo pipefail

# Slurm has already confined this script to the allocation's CPUs and GPUs, or has set CUDA_VISIBLE_DEVICES.
if [[ " $* " =~ \ --(count|gpus)[\ =] ]]; then
    share=() # the two exclude each other, so a flag that is given could not simply override ours
elif [ -n "${SLURM_JOB_GPUS:-}" ]; then
    share=(--gpus all)
else
    share=(--count "${SLURM_CPUS_ON_NODE:-1}")
fi

exec fleetrpc worker "${share[@]}" --ephemeral --exit-when-idle 10m --join-timeout 5m \
    --name "slurm-$SLURM_JOB_ID" --label "slurm_job=$SLURM_JOB_ID" \
    --work-dir "${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/fleetrpc-$UID/work" \
    --cache-dir "${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/fleetrpc-$UID/cache" "$@"
