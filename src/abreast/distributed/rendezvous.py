"""Where the ranks of another launcher's job find each other, and learn who is missing."""

import ipaddress
import json
import os
import socket
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from abreast.distributed.interfaces import choose_interface
from abreast.errors import ConfigurationError, TrainingError, listed
from abreast.launch import failures
from abreast.launch.clusters import LOCALHOST, Cluster, variable
from abreast.launch.output import print_error

_TIMEOUT = "ABREAST_JOIN_TIMEOUT"
_NOTICE_SECONDS = 30.0
_LONGEST_PAUSE = 0.5
_ATTEMPT = "abreast/attempt"


class NeverArrivedError(TrainingError):
    pass


@dataclass
class _Wait:
    seconds: float

    def __post_init__(self) -> None:
        self._started, self._pause, self._noticed = time.monotonic(), 0.005, False

    def goes_on(self, grace: float = 0.0) -> bool:
        time.sleep(self._pause)
        self._pause = min(_LONGEST_PAUSE, 1.2 * self._pause)
        return time.monotonic() - self._started < self.seconds + grace

    def deserves_notice(self) -> bool:
        due = not self._noticed and time.monotonic() - self._started > _NOTICE_SECONDS
        self._noticed |= due
        return due


def meet(cluster: Cluster, timeout: float) -> dist.Store:
    """Returns once all ranks have come, with a store that no earlier attempt of the job has written to."""
    wait = _Wait(variable(_TIMEOUT, int(timeout)))
    host = cluster.host or _host_through_mpi(cluster)
    first = cluster.job.rank == 0
    reached_at = None
    if first and not cluster.has_store:
        store = _open(cluster, host, timeout)
    else:
        reached_at = _reach(cluster, host, wait)
        store = dist.TCPStore(host, cluster.port, timeout=timedelta(seconds=timeout))
    own = {"node": cluster.node_rank, "reached_at": reached_at}
    attempt, address = _wait_for_ranks(store, cluster, own, wait) if first else _check_in(store, cluster, own, wait)
    choose_interface(address if first else reached_at, on_one_machine=cluster.job.num_nodes == 1 and _is_local(host))
    return attempt


def _open(cluster: Cluster, host: str, timeout: float) -> dist.Store:
    try:
        # Left to itself, the store listens on every interface.
        private = socket.create_server((LOCALHOST, cluster.port)).detach() if host == LOCALHOST else None
        return dist.TCPStore(
            host if private else "localhost",
            cluster.port,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=private,
        )
    except (OSError, RuntimeError) as error:
        raise ConfigurationError(
            f"Rank 0 cannot listen on port {cluster.port} ({str(error).splitlines()[0]}). Set MASTER_PORT to a free "
            "port, the same on all nodes."
        ) from None


def _reach(cluster: Cluster, host: str, wait: _Wait) -> str:
    """Waits until the store listens, which torch would do with pages of warnings. Returns its numeric address."""
    while True:
        try:
            with socket.create_connection((host, cluster.port), timeout=5) as probe:
                # A socket may be given the very port that it dials, and then reaches itself.
                if probe.getsockname() != probe.getpeername():
                    return str(probe.getpeername()[0])
            problem = "Connection refused"
        except OSError as error:
            problem = error.strerror or str(error)
        absent = f"Rank 0, on {host}, has not answered on port {cluster.port}"
        if wait.deserves_notice() and cluster.job.rank == 1:
            print_error(f"abreast: still waiting. {absent} ({problem}).")
        if not wait.goes_on():
            raise NeverArrivedError(
                f"{absent} within {wait.seconds:g} s ({problem}). Check that it has started, and that this node can "
                f"reach that address. {_TIMEOUT} sets the wait."
            )


def _wait_for_ranks(store: dist.Store, cluster: Cluster, own: Any, wait: _Wait) -> tuple[dist.Store, str | None]:
    name, size = uuid.uuid4().hex, cluster.job.world_size
    attempt = dist.PrefixStore(f"abreast/{name}", store)
    _register(attempt, 0, own)
    store.set(_ATTEMPT, json.dumps([name, cluster.identity]))
    while attempt.add("count", 0) < size:
        if wait.deserves_notice():
            print_error(f"abreast: still waiting. {_absences(attempt, cluster)}.")
        if not wait.goes_on():
            problem = (
                f"{_absences(attempt, cluster)} within {wait.seconds:g} s. Check that the script runs there, and can "
                f"reach {cluster.host or 'rank 0'} on port {cluster.port}. {_TIMEOUT} sets the wait."
            )
            attempt.set("verdict", problem)
            # The store may end with this process, and the others have yet to read that.
            time.sleep(2 * _LONGEST_PAUSE)
            raise NeverArrivedError(problem)
    # The last rank is the likeliest to be on another machine, and so to know this one's public address.
    address: str | None = json.loads(attempt.get(f"rank/{size - 1}"))["reached_at"]
    attempt.set("verdict", "go")
    return attempt, address


def _check_in(store: dist.Store, cluster: Cluster, own: Any, wait: _Wait) -> tuple[dist.Store, None]:
    """Register with rank 0.

    An agent's store outlives its ranks, so the first attempt that is found there may be stale.
    """
    answered, attempt, other_job = None, None, None
    while True:
        name, identity = json.loads(store.get(_ATTEMPT)) if store.check([_ATTEMPT]) else (None, None)
        if name != answered:
            answered, attempt = name, dist.PrefixStore(f"abreast/{name}", store)
            if identity != cluster.identity or attempt.check(["verdict"]):
                attempt, other_job = None, identity
            else:
                _register(attempt, cluster.job.rank, own)
        if attempt is not None and attempt.check(["verdict"]):
            if (verdict := attempt.get("verdict").decode()) == "go":
                return attempt, None
            failures.leave_the_report_to_others()
            raise NeverArrivedError(verdict)
        if other_job not in (None, cluster.identity) and not cluster.has_store:
            raise ConfigurationError(
                f"Port {cluster.port} on {cluster.host} belongs to another job ({other_job}) than this one "
                f"({cluster.identity}). Give each job its own MASTER_PORT, and all of its nodes the same size."
            )
        # Once this rank is counted, rank 0's clock decides.
        if not wait.goes_on(grace=wait.seconds + 5 if attempt is not None else 0):
            raise NeverArrivedError(
                f"Rank 0 has not come to port {cluster.port} on {cluster.host} within {wait.seconds:g} s, or has "
                f"started with another process as rank {cluster.job.rank}. {_TIMEOUT} sets the wait."
            )


def _register(attempt: dist.Store, rank: int, own: Any) -> None:
    attempt.set(f"rank/{rank}", json.dumps(own))
    if attempt.add(f"times/{rank}", 1) == 1:
        attempt.add("count", 1)


def _absences(attempt: dist.Store, cluster: Cluster) -> str:
    ranks = range(cluster.job.world_size)
    present = {rank: json.loads(attempt.get(f"rank/{rank}")) for rank in ranks if attempt.check([f"rank/{rank}"])}
    absent = [rank for rank in ranks if rank not in present]
    text = f"Rank{'s' if len(absent) > 1 else ''} {listed(absent)} of {len(ranks)}"
    if cluster.node_rank is not None:
        nodes = sorted(set(range(cluster.job.num_nodes)) - {entry["node"] for entry in present.values()})
        names = [cluster.node_names[node] if cluster.node_names else node for node in nodes]
        text += f", on node {listed(names)}," if names else ""
    twice = [rank for rank in present if attempt.add(f"times/{rank}", 0) > 1]
    return f"{text} did not arrive" + (f" (and several processes say they are rank {listed(twice)})" if twice else "")


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _host_through_mpi(cluster: Cluster) -> str:
    try:
        from mpi4py import MPI
    except ImportError:
        option = "-x MASTER_ADDR=HOST" if cluster.name == "Open MPI" else "-genv MASTER_ADDR HOST"
        raise ConfigurationError(
            f"This MPI job spans several nodes, and mpirun does not tell them where rank 0 is. Pass `{option}` with "
            "the first host's name, or install mpi4py."
        ) from None
    os.environ["MASTER_ADDR"] = host = str(MPI.COMM_WORLD.bcast(socket.gethostname()))
    return host
