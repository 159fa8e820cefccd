"""`abreast doctor`: what is installed, which job this is, and whether its ranks can talk."""

import os
import platform
import socket
import statistics
import sys
import time
from collections import Counter
from importlib import metadata

import torch
import torch.distributed as dist

from abreast.cli.parser import Parser, count
from abreast.distributed.communicator import Communicator
from abreast.distributed.groups import backend_for
from abreast.errors import ConfigurationError, listed
from abreast.launch import clusters, local_job, slurm
from abreast.strategies import DDPStrategy, registry
from abreast.strategies.memory import in_words, memory_per_device
from abreast.trainer.trainer import Trainer

_LARGE_BYTES = 16 << 20
_LIBRARIES = ("numpy", "safetensors", "transformers", "peft", "deepspeed", "horovod", "torch-xla", "ray")


def run_doctor(summary: str, arguments: list[str]) -> None:
    parser = Parser("doctor", summary)
    parser.add_argument("--devices", type=count, help="The ranks to start, outside a job: each GPU, or 2 processes.")
    parser.add_argument("--accelerator", default="auto", help="As for the Trainer.")
    options = parser.parse_args(arguments)
    cluster = clusters.detect()
    gpus = torch.cuda.device_count() if options.accelerator in ("auto", "cuda", "gpu") else 0
    devices = options.devices if options.devices is not None else "auto" if cluster or gpus else 2
    trainer = Trainer(accelerator=options.accelerator, devices=devices, strategy=DDPStrategy(), hang_timeout=60)
    if trainer.is_global_zero and not local_job.is_replaying_script():
        # First, since it is most needed where the ranks cannot connect.
        _show(versions=[_versions()], devices=_devices(), cluster=[_cluster(cluster)], engines=_engines())
    with trainer.communicator("doctor") as comm:
        lines, is_right = _trial(comm)
        setups = Counter(comm.all_gather_object(_versions()))
        hosts = Counter(comm.all_gather_object(socket.gethostname()))
    if trainer.is_global_zero:
        ranks = [listed(f"{number} on {host}" for host, number in hosts.items())]
        ranks += [f"VERSIONS DIFFER, {n} with: {setup}" for setup, n in setups.items()] if len(setups) > 1 else []
        _show(ranks=ranks, **{"all-reduce": lines})
    if not is_right:
        sys.exit(1)


def _show(**sections: list[str]) -> None:
    for label, lines in sections.items():
        for place, line in enumerate(lines):
            print(f"{'' if place else label:<12}{line}", flush=True)


def _versions() -> str:
    found = {"abreast": _version_of("abreast"), "Python": platform.python_version(), "torch": str(torch.__version__)}
    found["CUDA"] = torch.version.cuda
    if torch.cuda.is_available() and dist.is_nccl_available():
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    found |= {name: _version_of(name) for name in _LIBRARIES}
    return ", ".join(f"{name} {version}" for name, version in found.items() if version)


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _devices() -> list[str]:
    memory = in_words(memory_per_device(torch.device("cpu"), 1))
    lines = [f"cpu: {local_job.usable_cores()} cores, {memory}, {platform.system()} {platform.machine()}"]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lines.append(f"cuda:{index}: {gpu.name}, {in_words(gpu.total_memory)}")
    return [*lines, *(["mps"] if torch.mps.is_available() else [])]


def _cluster(cluster: clusters.Cluster | None) -> str:
    if cluster is not None:
        job = cluster.job
        place = f"{cluster.host or 'rank 0'}:{cluster.port}"
        return f"{cluster.name}: {job.world_size} ranks on {job.num_nodes} node(s), which meet at {place}"
    if slurm.job_name() is not None:
        return f"none: this is in Slurm job {slurm.job_name()}, but is not one of several tasks of `srun`"
    return "none: a script starts its own ranks"


def _engines() -> list[str]:
    by_problem: dict[str | None, list[str]] = {}
    for name in registry.names():
        try:
            problem = registry.look_up(name).cls.missing()
        except ConfigurationError as error:
            problem = str(error)
        by_problem.setdefault(problem, []).append(name)
    return [
        f"ready: {', '.join(names)}" if problem is None else f"not {listed(names, 1)}: {problem}"
        for problem, names in by_problem.items()
    ]


def _trial(comm: Communicator) -> tuple[list[str], bool]:
    size = comm.topology.world_size
    if size == 1:
        return ["not tried: one rank has no peer. `--accelerator cpu` tries two processes."], True
    large = torch.full((_LARGE_BYTES // 4,), comm.topology.rank + 1.0, device=comm.device)
    comm.all_reduce(large)
    wrong = int(comm.reduce_values([bool((large != size * (size + 1) / 2).any())])[0])
    latency, seconds = _time(comm, large[:1].zero_(), 50), _time(comm, large.zero_(), 7)
    # What each link carries, which can be compared across rank counts and with the hardware's figure.
    bus = 2 * (size - 1) / size * _LARGE_BYTES / seconds
    backend = backend_for(comm.device.type)
    interface = os.environ.get(f"{backend.upper()}_SOCKET_IFNAME")
    verdict = f"THE SUM IS WRONG on {wrong} rank(s)" if wrong else "the sum is right"
    return [
        f"{backend}{f' on {interface}' if interface else ''}, {size} ranks: {verdict}",
        f"latency {latency * 1e3:.2f} ms for 4 bytes; bus bandwidth {bus / 1e9:.2f} GB/s for 16 MiB",
    ], not wrong


def _time(comm: Communicator, tensor: torch.Tensor, rounds: int) -> float:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        comm.all_reduce(tensor)
        if tensor.is_cuda:
            torch.cuda.synchronize(tensor.device)
        times.append(time.perf_counter() - started)
    return statistics.median(times)
