"""Runs a command with simulated devices: `python -m simulated_cuda 2 pytest -m gpu`."""

import argparse
import hashlib
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from simulated_cuda import DEVICES, LIBRARY

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "abreast", "simulated-cuda")


def build():
    """The library's path. It is compiled once for each torch and each state of the sources."""
    torch = Path(find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        sys.exit(f"The simulated device needs a CPU build of torch, and torch {version('torch')} here has CUDA.")
    sources = b"".join(path.read_bytes() for path in sorted((HERE / "native").iterdir()))
    key = hashlib.sha256(sources + bytes(torch) + version("torch").encode()).hexdigest()[:12]
    library = CACHE / f"{key}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        compiler = ["c++", "-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"]
        linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiler, HERE / "native/library.cpp", *linked, "-o", partial], check=True)
        partial.replace(library)
    return library


def main():
    parser = argparse.ArgumentParser("python -m simulated_cuda", description=__doc__)
    parser.add_argument("devices", type=int, choices=range(1, 9))
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    paths = [HERE / "startup", HERE.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {LIBRARY: str(build()), DEVICES: str(arguments.devices), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    os.execvpe(arguments.command[0], arguments.command, os.environ | added)


if __name__ == "__main__":
    main()
