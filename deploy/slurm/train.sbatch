#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Watches a multi-node torchrun job with nothing installed on the nodes and no root:
#
#     sbatch --nodes=4 --gpus-per-node=8 train.sbatch train.py --your-flags
#
# The job gets a coordinator of its own on its first node, and `stallwatch run` is each node's agent.
# Verdicts appear in the job's output, and incidents in .stallwatch/ under the folder that you submit from.
# With STALLWATCH_ON_INCIDENT=recover, a job that should be tried again is requeued, without any faulty node.
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
host=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
port=$((20000 + SLURM_JOB_ID % 5000 * 2)) # jobs that share a node need different ports

# A certificate and a token that live as long as the job. Every node must see this folder, and nobody else may.
secrets=$(mktemp -d "$PWD/.stallwatch-job-$SLURM_JOB_ID.XXXXXX")
trap 'rm -rf "$secrets"' EXIT
trap : TERM # a requeue sends it, and the coordinator needs a moment to record that
[[ $host =~ ^[0-9.]+$ ]] && name=IP:$host || name=DNS:$host
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=stallwatch \
    -addext "subjectAltName=$name" -keyout "$secrets/tls.key" -out "$secrets/tls.crt" 2>/dev/null
openssl rand -hex 32 >"$secrets/token"
export STALLWATCH_AGENT_TOKEN_FILE=$secrets/token

# Should it fail, the job goes on unwatched. The token also keeps the node's other users out of the pages.
# It has a log of its own, as the job's output would otherwise show each verdict twice.
STALLWATCH_TLS_CERT=$secrets/tls.crt STALLWATCH_TLS_KEY=$secrets/tls.key STALLWATCH_HTTP_TOKEN_FILE=$secrets/token \
    stallwatch coordinator --listen "0.0.0.0:$port" --http 127.0.0.1:0 2>>"stallwatch-$SLURM_JOB_ID.log" &
coordinator=$!

# What each node runs.
train() {
    STALLWATCH_NODE=$SLURMD_NODENAME exec stallwatch run -- \
        torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${NPROC_PER_NODE:-gpu}" --rdzv-backend c10d \
        --rdzv-id "$SLURM_JOB_ID" --rdzv-conf "is_host=$((SLURM_NODEID == 0))" "$@"
}
export -f train

status=0
export STALLWATCH_SLURM_REQUEUE=${STALLWATCH_SLURM_REQUEUE:-true}
STALLWATCH_COORDINATOR=$host:$port STALLWATCH_TLS_CA=$secrets/tls.crt \
    srun bash -c 'train "$@"' train --rdzv-endpoint "$host:$((port + 1))" "$@" || status=$?

kill "$coordinator" 2>/dev/null && wait "$coordinator" || true
exit "$status"
