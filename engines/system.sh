#!/usr/bin/env bash
# Installs Slurm, Open MPI and iproute2 from Debian's packages, unless they are there.
set -euo pipefail
for program in slurmctld slurmd srun munged mpirun.openmpi ip; do
    if ! PATH=$PATH:/usr/sbin command -v $program >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive exec apt-get install -qq --no-install-recommends \
            slurmctld slurmd slurm-client munge openmpi-bin iproute2 >/dev/null
    fi
done
