"""Finding out which ranks have reached a call that the others did not know to expect.

All ranks count the same positions in their work, and send nothing while they do. A rank that reaches the call posts a
request in the job's store, with its position. Each other rank either reaches the call at that position too, or moves
past it. A rank that has moved past may already be blocked in a later collective, so a background thread watches for
the first request and publishes the rank's position. From then on the rank publishes each new position itself.
"""

import contextlib
import sys
import threading
import uuid

import torch.distributed as dist

from abreast.distributed.communicator import Communicator
from abreast.distributed.store import job_store
from abreast.distributed.store_communicator import Backoff, SubsetCommunicator
from abreast.utils.spans import span

_POLL_SECONDS = 0.5
_FIRST_REQUEST = "first-request"


class Attendance:
    """Creating it is a collective. The job must have a store."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._prefix = f"attendance/{comm.broadcast_object(uuid.uuid4().hex)}"
        self._store = dist.PrefixStore(self._prefix, job_store())
        self.position = 0
        # The position at which the first request was posted, once this rank knows of it.
        self.first_request: int | None = None
        self._publishing = threading.Lock()
        self._closed = threading.Event()
        self._watcher: threading.Thread | None = None

    def advance(self, position: int, *, may_be_awaited: bool = True) -> None:
        """Move past all earlier positions. `may_be_awaited` is False if no rank can have posted a request there."""
        self.position = position
        if self.first_request is not None:
            self._publish(self._store)
        elif self._watcher is None and may_be_awaited:
            self._watcher = threading.Thread(target=self._watch, name="abreast-attendance", daemon=True)
            self._watcher.start()

    @span("collective")
    def find_present(self) -> list[int]:
        """The ranks that make this call at the current position. Waits until every rank has done so or moved past."""
        store, position, topology = self._store, self.position, self._comm.topology
        self.first_request = int(store.compare_set(_FIRST_REQUEST, "", str(position)))
        self._publish(store)
        store.set(f"present/{position}/{topology.rank}", "")
        present = []
        for rank in range(topology.world_size):
            backoff = Backoff(self._comm)
            while True:
                # Read first, since a rank that is present says so before it moves on.
                has_passed = store.check([f"position/{rank}"]) and int(store.get(f"position/{rank}")) > position
                if store.check([f"present/{position}/{rank}"]):
                    present.append(rank)
                    break
                if has_passed:
                    break
                backoff.pause()
        return present

    def communicator_for(self, present: list[int]) -> Communicator:
        return SubsetCommunicator(self._comm, present, dist.PrefixStore(f"messages/{self.position}", self._store))

    def close(self) -> None:
        """Move past all positions, since another rank may yet post a request for the last one."""
        self._closed.set()
        if self._watcher is not None:
            self._watcher.join(2 * _POLL_SECONDS)
        self.position = sys.maxsize
        with contextlib.suppress(RuntimeError, ValueError):
            self._publish(self._store)

    def _watch(self) -> None:
        store = None
        # If the store is gone, the main thread finds out and reports it.
        with contextlib.suppress(RuntimeError, ValueError):
            while not self._closed.wait(_POLL_SECONDS) and self.first_request is None:
                # A connection of its own, since the main thread may be blocked in the shared one.
                store = store or self._store.clone()  # type: ignore[attr-defined]
                if store.check([_FIRST_REQUEST]):
                    self.first_request = int(store.get(_FIRST_REQUEST))
                    self._publish(store)

    def _publish(self, store: dist.Store) -> None:
        # Under a lock, so that neither thread overwrites the other's position with an older one.
        with self._publishing:
            store.set(f"position/{self._comm.topology.rank}", str(self.position))
