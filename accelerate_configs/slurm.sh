#!/usr/bin/env bash
# Train under SLURM until done: near the time limit, or when pre-empted, the run saves, requeues and resumes.
#   sbatch --nodes 2 --gpus-per-node 4 accelerate_configs/slurm.sh recipes/object_counting.py --config fsc147 --data DIR
#   sbatch --nodes 2 --gpus-per-node 4 accelerate_configs/slurm.sh verify
# Submit from the checkout with its environment active. ACCELERATE_CONFIG picks another file of this folder.
#SBATCH --job-name=recipe
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

config=${ACCELERATE_CONFIG:-accelerate_configs/ddp_multi_node.yaml}
processes=$((SLURM_NNODES * ${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}))
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000))
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150 # seconds that the launcher leaves its processes to save in

starter="accelerate launch"
if [[ ${1-} == verify ]]; then
  starter="python -m recipes verify"
  shift
fi

# What each node runs. SLURM_NODEID differs from node to node, so the inner shell expands it.
# A node that fails ends the step, as NCCL would leave the others waiting. One that was asked to stop
# must leave them time to save.
node='
asked=false
trap asked=true TERM
'$starter' --machine_rank "$SLURM_NODEID" "$@"
status=$?
if ((status != 0)) && ! $asked; then scancel --signal=TERM "$SLURM_JOB_ID.$SLURM_STEP_ID"; fi
exit $status'

# From Slurm 22.05 to 23.11, srun does not inherit the job's CPUs.
srun --kill-on-bad-exit=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c "$node" launcher \
  --config_file "$config" --num_machines "$SLURM_NNODES" --num_processes "$processes" \
  --main_process_ip "$first_node" --main_process_port "$port" "$@" &
launch=$!

out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1 # signals the job's steps, not this script
# Pre-emption and scancel signal every process themselves; SLURM requeues after the first, and not after the second.
trap ':' TERM

wait "$launch"
status=$?
while kill -0 "$launch" 2>/dev/null; do # a trapped signal ends `wait` early
  wait "$launch"
  status=$?
done

if $out_of_time && ((status != 0)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
