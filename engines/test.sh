#!/usr/bin/env bash
# Runs pytest, with the given arguments, in an environment that holds outside engines.
# Usage: test.sh deepspeed-horovod | clusters | peers | xla | ecosystem | libraries | oldest  ARGUMENT...
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$(engines/environment.sh "$1")
shift
export PYTHONPATH=$PWD/src PATH=$folder/bin:$PATH DS_ACCELERATOR=cpu
export PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 TPU_SKIP_MDS_QUERY=1 LD_LIBRARY_PATH=$folder/lib
command=(python -m pytest -q -p no:cacheprovider "$@")
# Launchers listen on every interface, so give them none but loopback where that is allowed.
for flags in --net '--net --map-root-user'; do
    # shellcheck disable=SC2086
    if unshare $flags python engines/loopback.py true 2>/dev/null; then
        exec unshare $flags python engines/loopback.py "${command[@]}"
    fi
done
echo "No private network is to be had here, so launchers will listen on this machine's." >&2
exec "${command[@]}"
