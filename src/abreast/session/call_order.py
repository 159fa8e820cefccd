"""Noticing that the ranks of a hand-written loop have made different calls, before their collectives get mixed up.

A step must not pay a message for this. So frequent calls only go into a checksum, which travels with the gradients.
Rare calls, such as `save`, first wait for each other in the job's store. A rank that has gone past such a call is
blocked in its next collective, so a thread answers for it.
"""

import contextlib
import json
import threading
import time
import uuid

import torch.distributed as dist

from abreast.distributed.communicator import Communicator
from abreast.distributed.store import StoreBackedCommunicator, job_store
from abreast.errors import TrainingError
from abreast.utils.spans import span

_POLL_SECONDS = 0.5
# Small, so that the sum of its squares over all ranks is exact in float32.
_MODULUS = 17
_AGREED = b"agreed"


def different_calls(step: int, *calls: tuple[str, str]) -> str:
    """The message for ranks that have parted. Each of `calls` is a rank's description and the name of its call."""
    (one, first), (other, second) = calls
    then = (
        f"calls it after other calls than {other}"
        if first == second
        else f"calls it, but {other} has gone on to {second}"
    )
    return (
        f"All ranks must call {first} together: at step {step}, {one} {then}. Take it out of any "
        "`if run.is_global_zero`, and leave the loop on all ranks at once, with run.should_stop = True."
    )


class CallOrder:
    def __init__(self, comm: Communicator) -> None:
        """A collective."""
        self._comm, self._name = comm, f"rank {comm.topology.rank}"
        self.checksum = 0
        # How many rare calls and how many calls in all this rank has made, and the latest.
        self._latest = 0, 0, ""
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        if comm.topology.world_size > 1:
            self._prefix = f"calls/{comm.broadcast_object(uuid.uuid4().hex)}"
            self._thread = threading.Thread(target=self._answer_for_main_thread, name="abreast-calls", daemon=True)
            self._thread.start()

    def note(self, name: str, code: int) -> None:
        """A call that each step makes. `code` tells it from the others, and is below the modulus."""
        rare, position, _ = self._latest
        self._latest, self.checksum = (rare, position + 1, name), (3 * self.checksum + code) % _MODULUS

    @span("purpose", "a call that all ranks must make")
    def meet(self, name: str, step: int) -> None:
        """Return once all ranks have come to this call, and raise if one has not."""
        rare, position, _ = self._latest
        self._latest = rare + 1, position + 1, name
        if self._thread is None:
            return
        store = dist.PrefixStore(f"{self._prefix}/{rare}", job_store())
        own = [position + 1, name, self._name, step]
        first = json.loads(store.compare_set("call", "", json.dumps(own)))
        if first[:2] != own[:2]:
            store.compare_set("verdict", "", different_calls(step, (first[2], first[1]), (self._name, name)))
        if store.add("arrived", 1) == self._comm.topology.world_size:
            store.compare_set("verdict", "", _AGREED.decode())
        if (verdict := self._wait_for_verdict(store)) != _AGREED:
            raise TrainingError(verdict.decode())
        # The store may live in rank 0, which must not leave before all have read it.
        self._comm.reduce_values([0])

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join(_POLL_SECONDS)

    @span("collective")
    def _wait_for_verdict(self, store: dist.Store) -> bytes:
        delay = 1e-4
        while not store.check(["verdict"]):
            if delay > 0.01 and isinstance(self._comm, StoreBackedCommunicator) and self._comm.departure():
                raise self._comm.lost()
            time.sleep(delay := min(1.5 * delay, 0.05))
        return store.get("verdict")

    def _answer_for_main_thread(self) -> None:
        with contextlib.suppress(RuntimeError, ValueError):
            # A connection of its own, since the main thread may be blocked in the shared one.
            connection = job_store().clone()  # type: ignore[attr-defined]
            while not self._closed.wait(_POLL_SECONDS):
                rare, position, name = self._latest
                store = dist.PrefixStore(f"{self._prefix}/{rare}", connection)
                if store.check(["call"]):
                    their_position, their_call, they, step = json.loads(store.get("call"))
                    if position >= their_position:
                        store.compare_set("verdict", "", different_calls(step, (they, their_call), (self._name, name)))
