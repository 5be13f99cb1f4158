#!/bin/bash
# A cluster with one worker in each task, and the orchestrator beside this script.
#
#   sbatch --nodes=4 --ntasks=16 examples/cluster.sbatch upn512 --set links.loss=1%
#
# The first argument is the topology, and the rest go to 'fabriclab submit'. Use no more tasks than the
# topology has devices. Only the cluster's folder, which holds the keys, has to be on a shared disk.
# FABRICLAB_HOST picks the address at which workers join, on a node that has several networks.
# Afterwards, 'fabriclab report --cluster slurm-JOBID' draws the job, and 'down --purge' removes its record.
#SBATCH --job-name=fabriclab
#SBATCH --ntasks=2
#SBATCH --time=00:30:00
set -euo pipefail

export FABRICLAB_CLUSTER="slurm-$SLURM_JOB_ID"
trap 'fabriclab down; wait' EXIT

# Debian and Ubuntu resolve a node's own name to 127.0.1.1, which no other node can reach.
own_address() {
    { getent ahostsv4 "$(hostname)" || true; hostname -I | tr ' ' '\n'; } |
        awk '$1 ~ /^[0-9.]+$/ && $1 !~ /^127\./ && !found { found = $1 } END { print found ? found : "127.0.0.1" }'
}

fabriclab up "${1:-upn512}" --detach --workers "$SLURM_NTASKS" --remote "${FABRICLAB_HOST:-$(own_address)}:0"
srun fabriclab worker &
fabriclab submit "${@:2}"
