#!/usr/bin/env bash
# Installs Slurm, Open MPI, iproute2 and Chromium from Debian's packages, unless they are there.
set -euo pipefail
for program in slurmctld slurmd srun munged mpirun.openmpi ip chromium; do
    if ! PATH=$PATH:/usr/sbin command -v $program >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive exec apt-get install -qq --no-install-recommends \
            slurmctld slurmd slurm-client munge openmpi-bin iproute2 chromium >/dev/null
    fi
done
