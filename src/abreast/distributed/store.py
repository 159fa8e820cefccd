"""The job's key-value store, through which ranks communicate without a collective."""

import atexit
import contextlib
import os
import socket
import time

import torch
import torch.distributed as dist

from abreast._compat.process_groups import default_store
from abreast.config import Topology
from abreast.distributed.communicator import Communicator
from abreast.errors import RankLostError
from abreast.launch import shared_files
from abreast.launch.supervisor import remove_files
from abreast.utils.spans import span

# How long a failing rank gives the others to fail in the same way, before it closes its connections.
_GRACE_SECONDS = 0.5

# For a job whose torch process group has no store that will do.
_own: dist.Store | None = None
# Counts Trainer calls, as every rank does alike.
_calls = 0


def job_store() -> dist.Store:
    return dist.PrefixStore("abreast", _own or default_store())


def ensure_job_store(comm: Communicator) -> None:
    """Create a store unless the job has one, using any communicator to share its address. A collective."""
    global _own
    # torchrun's store holds what earlier attempts left, and a signal may end it while a checkpoint is being written.
    is_the_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if _own is not None or (dist.is_initialized() and not is_the_agents) or comm.topology.world_size == 1:
        return
    first = comm.topology.rank == 0
    hosts = comm.all_gather_object(socket.gethostname())
    if len(set(hosts)) == 1 and os.environ.get("GROUP_WORLD_SIZE", "1") == "1":
        created = shared_files.create_file() if first else ""
        if first:
            atexit.register(remove_files, [created])
        address = comm.broadcast_object(shared_files.address_of(created))
        path = created or shared_files.open_address(address)
        # Containers may share a host's name and not its files.
        if all(comm.all_gather_object(path is not None)):
            _own = dist.FileStore(str(path), -1)
            return
    server = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False) if first else None
    port = comm.broadcast_object(server.port if server else 0)
    _own = server or dist.TCPStore(os.environ["MASTER_ADDR"] if is_the_agents else hosts[0], port)


def is_first_to(key: str) -> bool:
    """Whether no rank asked with this key before. True where the others cannot be reached."""
    try:
        return job_store().add(key, 1) == 1
    except (RuntimeError, ValueError):
        return True


def departure_on(store: dist.Store, call: int | None = None) -> str | None:
    """Why a rank has left the given call, by default the latest. None if no rank has."""
    key = f"{call or _calls}/cause"
    return store.get(key).decode() if store.check([key]) else None


@span("collective")
class StoreBackedCommunicator(Communicator):
    """A communicator whose ranks learn from the job's store why one of them has left."""

    def __init__(self, topology: Topology, device: torch.device, *, new_call: bool = True) -> None:
        global _calls
        super().__init__(topology, device)
        _calls += new_call
        self.call = _calls

    def is_first_to(self, key: str) -> bool:
        return is_first_to(f"{self.call}/{key}")

    def abandon(self, cause: str) -> None:
        with contextlib.suppress(RuntimeError, ValueError):
            store = job_store()
            if store.add(f"{self.call}/left", 1) == 1:
                store.set(f"{self.call}/cause", f"rank {self.topology.rank} left the call with {cause}")
            deadline = time.monotonic() + _GRACE_SECONDS
            while store.add(f"{self.call}/left", 0) < self.topology.world_size and time.monotonic() < deadline:
                time.sleep(0.01)

    def departure(self) -> str | None:
        with contextlib.suppress(RuntimeError, ValueError):
            return departure_on(job_store(), self.call)
        return None

    def lost(self) -> RankLostError:
        rank = dist.get_rank() if dist.is_initialized() else self.topology.rank
        if (cause := self.departure()) is not None:
            return RankLostError(f"Rank {rank} lost its connection to another rank: {cause}")
        return RankLostError(
            f"Rank {rank} lost its connection to another rank. Every rank must make the same Trainer calls: "
            "look for one under `if trainer.is_global_zero`, or for a rank that has exited."
        )
