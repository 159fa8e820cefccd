"""Which job a Trainer runs in. Nothing here starts or contacts a process."""

import os

from abreast.config import Job
from abreast.errors import ConfigurationError
from abreast.launch import clusters, local_job
from abreast.launch.clusters import variable


def find_job(devices: int | None, num_nodes: int | None, default: int, group: tuple[int, int] | None) -> Job:
    """`default` is the device count where none was asked for, and `group` an existing (rank, world size)."""
    started = local_job.current()
    if started is None and (outside := outside_job(num_nodes, group)) is not None:
        require_match(outside, devices, num_nodes)
        return outside
    if horovodrun_job() is not None:
        raise ConfigurationError(
            "horovodrun started this process, and only strategy='horovod' can join its job. Use that strategy, or "
            "start the script with plain `python` or torchrun."
        )
    if num_nodes not in (None, 1):
        how = (
            "Start it with `srun`, one task for each device."
            if "SLURM_JOB_ID" in os.environ
            else f"Run `abreast run --nnodes {num_nodes} ...` on each of them."
        )
        raise ConfigurationError(
            f"num_nodes={num_nodes}, but no launcher for several machines started this process, so its job has 1. {how}"
        )
    # A rank that has yet to join must decide as rank 0 did before it started the others.
    joined = started is not None and group is not None
    size = devices or (started.world_size if started and joined else default)
    if size == 1:
        return Job()
    rank = started.rank if started else 0
    return Job(rank, size, local_rank=rank, launcher="own")


def outside_job(num_nodes: int | None, group: tuple[int, int] | None) -> Job | None:
    """The job of another launcher, or of the user's own process group."""
    try:
        cluster = clusters.detect()
    except ConfigurationError:
        if group is None:
            raise
        cluster = None
    if cluster is None or group not in (None, (cluster.job.rank, cluster.job.world_size)):
        return None if group is None else clusters.job_from_variables(*group, num_nodes)
    if cluster.name == clusters.BARE:
        # The variables may say nothing of nodes, and then the Trainer's word counts.
        return clusters.job_from_variables(cluster.job.rank, cluster.job.world_size, num_nodes)
    return cluster.job


def horovodrun_job(*, or_mpirun: bool = False) -> Job | None:
    for prefix in ("HOROVOD", "OMPI_COMM_WORLD") if or_mpirun else ("HOROVOD",):
        if f"{prefix}_RANK" in os.environ:
            rank, local_rank = (variable(f"{prefix}_{name}", 0) for name in ("RANK", "LOCAL_RANK"))
            size, per_node = (variable(f"{prefix}_{name}", 1) for name in ("SIZE", "LOCAL_SIZE"))
            return Job(rank, size, local_rank, variable(f"{prefix}_CROSS_SIZE", size // per_node), "outside")
    return None


def require_match(job: Job, devices: int | None, num_nodes: int | None) -> None:
    for name, asked, found in (
        ("devices", devices, job.ranks_here),
        ("num_nodes", num_nodes, job.num_nodes),
    ):
        if asked not in (None, found):
            raise ConfigurationError(
                f"{name}={asked}, but this process is in a job of {job.world_size} ranks on {job.num_nodes} "
                f"node(s), which means {name}={found}. Leave {name} out, or change the job."
            )
