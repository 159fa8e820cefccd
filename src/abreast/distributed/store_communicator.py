"""Collectives among some of the ranks, through the key-value store. They are slow, but need no process group."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast.distributed.communicator import Communicator, Reduction, T, pickled
from abreast.distributed.store import StoreBackedCommunicator
from abreast.utils.heartbeat import heartbeat
from abreast.utils.spans import span

# A TCPStore refuses values of more than 8 MB.
_CHUNK_BYTES = 4 << 20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.02
_COMBINE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum}


@span("collective")
class Backoff:
    """The pauses of a rank that polls the store. A blocking wait could not notice that another rank has failed."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._seconds = _SHORTEST_PAUSE

    def pause(self) -> None:
        time.sleep(self._seconds)
        self._seconds = min(2 * self._seconds, _LONGEST_PAUSE)
        comm = self._comm
        if self._seconds == _LONGEST_PAUSE and isinstance(comm, StoreBackedCommunicator) and comm.departure():
            raise comm.lost()


@span("collective")
class SubsetCommunicator(Communicator):
    """Only `members` call the collectives. Ranks keep their numbers, and an absent rank's value is None.

    Args:
        comm: The communicator of all the ranks.
        members: The ranks that take part, in order.
        store: A store whose keys no other communicator uses.
    """

    def __init__(self, comm: Communicator, members: Sequence[int], store: dist.Store) -> None:
        super().__init__(comm.topology, comm.device)
        self._comm, self._members, self._store = comm, members, store
        self._count = 0
        self._previous_keys: list[str] = []

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> None:
        parts = self.all_gather_object(tensor.detach().to("cpu", copy=True))
        tensor.detach().copy_(functools.reduce(_COMBINE[op], [parts[rank] for rank in self._members]))

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        own = tensor.detach().to("cpu", copy=True) if self.topology.rank == source else None
        values = self.broadcast_object(own, source)
        assert values is not None
        tensor.detach().copy_(values)

    def all_gather_object(self, value: T) -> list[T]:
        self._count += 1
        values: list[Any] = [None] * self.topology.world_size
        values[self.topology.rank] = value
        if others := [rank for rank in self._members if rank != self.topology.rank]:
            keys = self._send(pickled(value))
            for rank in others:
                values[rank] = self.unpickle(self._receive(rank))
            # Every member has sent this message, and so has read the previous one.
            for key in self._previous_keys:
                self._store.delete_key(key)
            self._previous_keys = keys
        heartbeat.beats += 1
        return values

    def _send(self, payload: bytes) -> list[str]:
        header = f"{self._count}/{self.topology.rank}"
        chunks = {f"{header}/{start}": start for start in range(0, len(payload), _CHUNK_BYTES)}
        for key, start in chunks.items():
            self._store.set(key, payload[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
        self._store.set(header, str(len(payload)))
        return [header, *chunks]

    def _receive(self, rank: int) -> bytes:
        header, backoff = f"{self._count}/{rank}", Backoff(self._comm)
        while not self._store.check([header]):
            backoff.pause()
        starts = range(0, int(self._store.get(header)), _CHUNK_BYTES)
        return b"".join(self._store.get(f"{header}/{start}") for start in starts)
