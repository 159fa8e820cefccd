"""The process groups, which last until the process exits."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from abreast._compat.process_groups import abort_together
from abreast.config import Job
from abreast.distributed.rendezvous import meet
from abreast.errors import ConfigurationError
from abreast.launch import clusters
from abreast.launch.output import reserve_standard_descriptors
from abreast.utils.environment import LOOPBACK, environment

T = TypeVar("T")
# Ranks may take this long to start, however short `hang_timeout` is.
_STARTUP_SECONDS = 60.0
# The watchdog decides when Abreast's own collectives have waited too long, since it can tell a hang from a compile.
NEVER = timedelta(days=20)
# All ranks, split into groups.
Partition = tuple[tuple[int, ...], ...]

# Only this table holds our groups, because a group's sockets stay open for as long as anything refers to it.
# It is keyed by the default group, which a user may destroy and make again.
_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[Any, ...], Any]]
_groups = weakref.WeakKeyDictionary()


def existing_job() -> tuple[int, int] | None:
    """This process's rank and world size, if it already has a process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def backend_for(device_type: str) -> str:
    return str(dist.Backend.default_device_backend_map[device_type])


def join(job: Job, device: torch.device, timeout: float, store_file: str | None) -> None:
    """Make the default group unless there is one.

    Without `store_file`, the environment says where the rendezvous is.
    """
    if dist.is_initialized():
        return
    reserve_standard_descriptors()
    timeout = max(timeout, _STARTUP_SECONDS)
    cluster = None if store_file else clusters.detect()
    store = dist.FileStore(str(store_file), -1) if cluster is None else meet(cluster, timeout)
    # torch replaces the exception hook, and its version would print a failure once for each rank.
    excepthook = sys.excepthook
    try:
        dist.init_process_group(
            backend_for(device.type),
            store=store,
            rank=job.rank,
            world_size=job.world_size,
            timeout=timedelta(seconds=timeout),
            device_id=None if device.type == "cpu" else device,
        )
    except dist.DistBackendError as error:
        if "Duplicate GPU" not in str(error):
            raise
        raise ConfigurationError(
            f"Two ranks have the same GPU: this node runs {job.ranks_here} ranks, and each sees "
            f"{torch.cuda.device_count()} GPU(s). Start one process for each GPU, or use accelerator='cpu'."
        ) from error
    sys.excepthook = excepthook
    # For the user's collectives, which may be made where no watchdog runs.
    _lengthen_timeout(_world(), timedelta(seconds=max(1800, 4 * timeout)))
    atexit.register(_leave, os.getpid())


def own_group(
    device_type: str, timeout: float, partition: Partition | None = None, *, for_mesh: bool = False
) -> dist.ProcessGroup:
    """This rank's group, apart from the default one so that users' collectives never mix with ours."""
    backend = backend_for(device_type)
    parts = partition or (tuple(range(dist.get_world_size())),)

    def make() -> dist.ProcessGroup:
        ranks = [list(part) for part in parts]
        patience = timedelta(seconds=max(timeout, _STARTUP_SECONDS))
        with _new_threads_in_batch_mode() if backend == "gloo" else nullcontext(), _without_splits(len(parts) > 1):
            group = dist.new_subgroups_by_enumeration(ranks, patience, backend)[0]
        _lengthen_timeout(group, NEVER)
        return cast(dist.ProcessGroup, group)

    return lasting(("mesh" if for_mesh else "messages", backend, parts), make)


def _lengthen_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    # Other backends raise, and keep the timeout that they were made with.
    if dist.get_backend(group) in ("gloo", "nccl"):
        group.set_timeout(timeout)


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


@contextmanager
def _without_splits(wanted: bool) -> Iterator[None]:
    """Has NCCL make a group's communicator at its first use, among its own ranks.

    While the default group is bound to a device, torch splits the world's communicator once for each part, with all
    ranks taking part. A mesh axis of size 1 would cost as many splits as there are ranks, and is never used.
    """
    world, device = _world(), _world().bound_device_id
    world.bound_device_id = None if wanted else device
    try:
        yield
    finally:
        world.bound_device_id = device


@contextmanager
def _new_threads_in_batch_mode() -> Iterator[None]:
    """Keep the threads that start in the block from preempting a running thread when they wake.

    gloo's socket thread would preempt a rank in the middle of a send, and then spin on that rank's lock for a full time
    slice. With no core to spare, this makes a small message several times slower.
    """
    tasks = "/proc/self/task"
    before = set(os.listdir(tasks)) if os.path.isdir(tasks) else None
    yield
    for thread in set(os.listdir(tasks)) - before if before is not None else ():
        with suppress(OSError):
            os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))


def destroy_groups() -> None:
    """Close our groups, which wakes the ranks that wait in them. A mesh's stay: sharded weights depend on them."""
    table = _groups.get(dist.group.WORLD, {}) if dist.group.WORLD is not None else {}
    keys = [key for key in table if key[0] == "messages"]
    if on_gpus := [table[key] for key in keys if key[1] == "nccl"]:
        abort_together(on_gpus)
    for key in keys:
        dist.destroy_process_group(table.pop(key))


def lasting(key: tuple[Any, ...], make: Callable[[], T]) -> T:
    """What `make` gave for this key, kept for as long as the process group."""
    table = _groups.setdefault(_world(), {})
    if key not in table:
        table[key] = make()
    return cast(T, table[key])


@contextmanager
def group_of_one(device: torch.device) -> Iterator[None]:
    """For an engine that needs a process group even to run alone."""
    if dist.is_initialized():
        if dist.get_world_size() > 1:
            raise ConfigurationError("This strategy cannot run one rank alone inside a larger job. Use all of them.")
        yield
        return
    excepthook = sys.excepthook
    with environment({"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}):
        dist.init_process_group(backend_for(device.type), store=dist.HashStore(), rank=0, world_size=1)
        sys.excepthook = excepthook
        try:
            yield
        finally:
            _leave(os.getpid())


def _leave(pid: int) -> None:
    # A process that exits with a live group sometimes aborts.
    if os.getpid() == pid and dist.is_initialized():
        _groups.clear()
        dist.destroy_process_group()
