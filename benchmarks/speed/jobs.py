"""Starting the ranks of a measurement, and summing up its rounds."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import network

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "PJRT_DEVICE": "CPU"}
VARIABLES |= {"CPU_NUM_DEVICES": "2", "TPU_SKIP_MDS_QUERY": "1"}
VARIABLES["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))


def python_of(environment):
    if environment is None:
        return sys.executable
    folder = subprocess.run(
        [ROOT / "engines/environment.sh", environment], stdout=subprocess.PIPE, text=True, check=True
    )
    return f"{folder.stdout.strip()}/bin/python"


def run_job(script, *arguments, ranks=1, environment=None, hosts=None):
    """What rank 0 leaves in result.json. With `hosts`, from `two_hosts`, each rank runs on one of them."""
    python = python_of(environment)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared = os.environ | VARIABLES
    if hosts is not None:
        meeting["MASTER_ADDR"], shared["GLOO_SOCKET_IFNAME"] = network.ADDRESSES[0], network.INTERFACE
    for name, own in ("PATH", Path(python).parent), ("LD_LIBRARY_PATH", Path(python).parent.parent / "lib"):
        shared[name] = os.pathsep.join(filter(None, [str(own), shared.get(name)]))
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/output", "w+") as output:
        processes = []
        for rank in range(ranks):
            own = meeting | sizes | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if ranks > 1 else {}
            command = [*(hosts[rank] if hosts else ()), python, HERE / script, *map(str, arguments)]
            processes.append(subprocess.Popen(command, cwd=folder, env=shared | own, stdout=output, stderr=output))
        try:
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.5)
        finally:
            for process in processes:
                process.kill()
        if any(codes):
            sys.exit(f"{script} {arguments} has failed:\n{Path(output.name).read_text()[-4000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def ratios(values, measures):
    """Round by round: the median, the lowest and the highest."""
    each = [value / measure for value, measure in zip(values, measures, strict=True)]
    return statistics.median(each), min(each), max(each)


def shown(summary):
    return "{:.2f} ({:.2f}–{:.2f})".format(*summary)
