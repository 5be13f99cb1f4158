#!/bin/bash
# A cluster with one worker in each task, and the orchestrator beside this script.
#
#   sbatch --nodes=4 --ntasks=16 examples/cluster.sbatch upn512 --set links.loss=1%
#
# The first argument is the topology, and the rest go to 'fabriclab submit'. Use no more tasks than the
# topology has devices. Only the cluster's folder, which holds the keys, has to be on a shared disk.
#SBATCH --job-name=fabriclab
#SBATCH --ntasks=2
#SBATCH --time=00:30:00
set -euo pipefail

export FABRICLAB_CLUSTER="slurm-$SLURM_JOB_ID"
trap 'fabriclab down; wait' EXIT

fabriclab up "${1:-upn512}" --detach --workers "$SLURM_NTASKS" --remote "${FABRICLAB_HOST:-$(hostname)}:0"
srun fabriclab worker &
fabriclab submit "${@:2}"
