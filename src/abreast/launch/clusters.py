"""Reading from the environment which launcher has started this process, and where the rendezvous is."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from abreast.config import Job
from abreast.errors import ConfigurationError
from abreast.launch import slurm

LOCALHOST = "127.0.0.1"
BARE = "RANK and WORLD_SIZE"
# Set where RANK and WORLD_SIZE describe no outside job: the script starts its own ranks, or has done so.
OWN_RANKS = "ABREAST_OWN_RANKS"
# Below the ports that the system hands out by itself.
_PORTS = range(20000, 32000)
# The variables for the rank, the size, and both of these on this node.
_MPI = {
    "Open MPI": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}


@dataclass(frozen=True)
class Cluster:
    name: str
    job: Job
    # Rank 0's address. None where only MPI itself can tell.
    host: str | None
    port: int
    # The same on all ranks, and different in other jobs as far as the launcher lets on.
    identity: str
    node_rank: int | None = None
    node_names: tuple[str, ...] = ()
    # torchrun's agent holds the store at that address. Under other launchers rank 0 opens it.
    has_store: bool = False

    @property
    def is_named(self) -> bool:
        """Whether no other job on this machine has had this identity."""
        return not self.identity.endswith(" ranks")


def detect(*, whole_nodes: bool = False) -> Cluster | None:
    """The innermost launcher: torchrun and mpirun may both run inside a Slurm job.

    `whole_nodes` is for an agent, which starts each node's ranks itself.
    """
    if OWN_RANKS in os.environ:
        return None
    readers: list[Callable[[], Cluster | None]] = [lambda: _kubeflow(whole_nodes), _torchrun, _mpi, _slurm]
    cluster = next(filter(None, (read() for read in readers)), None)
    if cluster is None and variable("WORLD_SIZE", 1) > 1 and ("RANK" in os.environ or "NODE_RANK" in os.environ):
        absent = " and ".join(name for name in ("RANK", "MASTER_ADDR") if name not in os.environ)
        raise ConfigurationError(
            f"WORLD_SIZE={os.environ['WORLD_SIZE']} says that this process has peers, but without {absent} it cannot "
            "join them, and each would train a model of its own. Set that, use `abreast run`, or unset WORLD_SIZE."
        )
    if cluster is not None and cluster.job.rank >= cluster.job.world_size:
        raise ConfigurationError(
            f"This process is rank {cluster.job.rank} of a job of {cluster.job.world_size} ranks. Ranks count from 0."
        )
    return cluster


def variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.strip().isdigit():
        raise ConfigurationError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text)


def job_from_variables(rank: int, world_size: int, num_nodes: int | None = None) -> Job:
    """With what torchrun's variables say of this node."""
    local_size = variable("LOCAL_WORLD_SIZE", max(1, world_size // (num_nodes or 1)))
    nodes = variable("GROUP_WORLD_SIZE", -(-world_size // max(1, local_size)))
    return Job(rank, world_size, variable("LOCAL_RANK", rank % max(1, local_size)), nodes, "outside", local_size)


def _torchrun() -> Cluster | None:
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return None
    rank, size, host = variable("RANK", 0), variable("WORLD_SIZE", 1), os.environ["MASTER_ADDR"]
    # Kubernetes gives each rank a pod of its own.
    in_pods = "KUBERNETES_SERVICE_HOST" in os.environ and not {"LOCAL_RANK", "LOCAL_WORLD_SIZE"} & set(os.environ)
    elastic = "TORCHELASTIC_RUN_ID" in os.environ
    # enroot and many job scripts copy these from Slurm's or MPI's, which know the nodes as well.
    if not elastic and (outer := _mpi() or _slurm()) and (outer.job.rank, outer.job.world_size) == (rank, size):
        return replace(outer, job=replace(outer.job, local_rank=variable("LOCAL_RANK", outer.job.local_rank)))
    if not elastic and size == 1 and slurm.in_a_step():
        return None
    return Cluster(
        "torchrun" if elastic else "Kubeflow" if in_pods else BARE,
        job_from_variables(rank, size, size if in_pods else None),
        host,
        variable("MASTER_PORT", 29500),
        f"{size} ranks",
        variable("GROUP_RANK", 0) if elastic else rank if in_pods else None,
        has_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _kubeflow(whole_nodes: bool) -> Cluster | None:
    """Kubeflow's operators leave torchrun's arguments in variables, whatever the pod's command is."""
    if "TORCHELASTIC_RUN_ID" in os.environ or "PET_NODE_RANK" not in os.environ:
        return None
    rank, size = variable("PET_NODE_RANK", 0), variable("PET_NNODES", 1)
    per_node = os.environ.get("PET_NPROC_PER_NODE", "1")
    # A lone pod that is not told its rank starts one for each GPU by itself.
    if per_node in ("auto", "gpu") and not whole_nodes and (size > 1 or "WORLD_SIZE" in os.environ):
        import torch

        per_node = str(torch.cuda.device_count())
    if per_node.isdigit() and int(per_node) > 1 and not whole_nodes:
        raise ConfigurationError(
            f"This job is to have {per_node} ranks in each pod (PET_NPROC_PER_NODE), and plain `python` is one. Make "
            "the pod's command `abreast run train.py`, or `torchrun train.py`."
        )
    host = os.environ.get("PET_MASTER_ADDR") or os.environ.get("MASTER_ADDR")
    if size == 1 or host is None:
        return None
    port = variable("PET_MASTER_PORT", variable("MASTER_PORT", 29500))
    return Cluster("Kubeflow", Job(rank, size, 0, size, "outside", 1), host, port, f"{size} ranks", rank)


def _mpi() -> Cluster | None:
    for name, variables in _MPI.items():
        if all(each in os.environ for each in variables) and variable(variables[1], 1) > 1:
            rank, size, local_rank, local_size = (variable(each, 0) for each in variables)
            job = Job(rank, size, local_rank, -(-size // local_size), "outside", local_size)
            alone = local_size == size
            identity = f"mpirun {_process_without(variables[0])}" if alone else f"mpirun of {size} ranks"
            return Cluster(name, job, *_address(LOCALHOST if alone else None, identity), identity)
    return None


def _slurm() -> Cluster | None:
    if not slurm.in_a_step() or (size := variable("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return None
    nodes = slurm.expand_nodes(os.environ.get("SLURM_STEP_NODELIST", "")) or [LOCALHOST]
    counts, node = slurm.tasks_per_node(os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")), variable("SLURM_NODEID", 0)
    local_size = counts[node] if node < len(counts) else size // len(nodes)
    job = Job(variable("SLURM_PROCID", 0), size, variable("SLURM_LOCALID", 0), len(nodes), "outside", local_size)
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ['SLURM_STEP_ID']}"
    identity = f"Slurm step {step}, restart {variable('SLURM_RESTART_COUNT', 0)}"
    host = LOCALHOST if len(nodes) == 1 else nodes[0]
    return Cluster("Slurm", job, *_address(host, identity), identity, node, tuple(nodes))


def _address(host: str | None, identity: str) -> tuple[str | None, int]:
    port = _PORTS[zlib.crc32(identity.encode()) % len(_PORTS)]
    return os.environ.get("MASTER_ADDR", host), variable("MASTER_PORT", port)


def _process_without(name: str) -> str:
    """The id and start time of the nearest ancestor that lacks this variable, and so has set it."""
    pid = os.getppid()
    try:
        while True:
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            if f"\0{name}=".encode() not in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                return f"{pid}-{fields[19]}"
            pid = int(fields[1])
    except OSError:
        return str(pid)
