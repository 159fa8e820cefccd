#!/usr/bin/env bash
# Prints the folder of an environment that holds outside engines, and builds it unless it is cached.
# Usage: environment.sh deepspeed-horovod | clusters | peers | xla | ecosystem | libraries | oldest
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
name=${1:?Name an environment: deepspeed-horovod, clusters, peers, xla, ecosystem, libraries or oldest}
pins=$here/$name.txt
constraints=$here/../constraints.txt
development=$here/../.venv/bin/python

# Lets the environment import all that the development one has, torch included.
borrow() {
    local where='import sysconfig; print(sysconfig.get_path("purelib"))'
    "$development" -c "$where" >"$("$folder/bin/python" -c "$where")/development.pth"
}

build_on_development() {
    "$development" -m venv "$folder"
    borrow
    install --constraint "$constraints" --requirement "$pins"
}

# The newest torch that installs, with all that the core's tests need.
build_ecosystem() {
    "$development" -m venv "$folder"
    install --requirement "$pins" --editable "$here/..[dev,report,transformers]"
}

# Libraries that are built on Lightning. Some need older versions than the constraints have.
build_libraries() {
    "$development" -m venv "$folder"
    borrow
    install --requirement "$pins"
}

# The lower bounds of the transformers extra.
build_oldest() {
    "$development" -m venv "$folder"
    install --requirement "$pins" --editable "$here/..[dev,transformers]"
}

build_deepspeed-horovod() {
    "$development" -m venv "$folder"
    borrow
    install 'setuptools<80' wheel
    # Both read torch while they build, so it has to be there already.
    DS_ACCELERATOR=cpu CXX=$here/cxx20 CXXFLAGS=-O0 MAKEFLAGS=-j$(nproc) HOROVOD_DEBUG=1 \
        HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 \
        HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
        install --no-build-isolation --constraint "$constraints" --requirement "$pins"
}

build_xla() {
    command -v micromamba >/dev/null || { echo "The xla environment needs micromamba on the PATH." >&2; exit 1; }
    # The oldest Python and torch that Abreast supports. pip's torch 2.9 would bring several GB of CUDA.
    # MinIO is the S3 server for the tests of remote folders.
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge \
        python=3.10 'pytorch=2.9.1=cpu*' numpy pip 'minio-server=2025.01.20.*'
    install --requirement "$pins"
}

install() { "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"; }

build=build_$name
declare -F "$build" >/dev/null || build=build_on_development
borrows() { declare -f "$build" | grep -qw borrow; }

# Its own pins and recipe, and the torch that it was built against.
key=$({ cat "$pins"; declare -f "$build"; ! borrows || grep '^torch==' "$constraints"; } | sha256sum | cut -c1-12)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/abreast/engines
folder=$cache/$name-$key
if [ ! -e "$folder/built" ]; then
    echo "Building the $name environment in $folder. This takes several minutes, once." >&2
    rm -rf "$cache/$name"-*
    mkdir -p "$cache"
    "$build" >&2
    echo "Built the $name environment in $SECONDS s." >&2
    touch "$folder/built"
fi
# Again, since another checkout may have built it.
! borrows || borrow
echo "$folder"
