"""The communicator on `torch.distributed`."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from abreast.config import Topology
from abreast.distributed import groups
from abreast.distributed.communicator import Reduction, T, pickled
from abreast.distributed.store import StoreBackedCommunicator
from abreast.errors import RankLostError
from abreast.utils.heartbeat import heartbeat
from abreast.utils.spans import span

_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
_COMBINE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum}
# By the number of ranks: up to which size a host tensor is exchanged directly. For two, a ring sends no less.
_DIRECT_BYTES = {2: 32 << 20, 3: 256 << 10, 4: 256 << 10}


@span("collective")
def _post(group: Any, sent: Sequence[Tensor], received: Sequence[Tensor], rank: int) -> list[Any]:
    """Send each other rank its item of `sent`, and receive its item of `received`."""
    others = [other for other in range(len(sent)) if other != rank]
    return [group.send([sent[o]], o, 0) for o in others] + [group.recv([received[o]], o, 0) for o in others]


@span("collective")
def _wait_for(works: list[Any]) -> None:
    try:
        for work in works:
            work.wait(groups.NEVER)
    finally:
        # A `Work` object that is still referenced keeps the group's sockets open.
        work = None
        works.clear()


def exchange_directly(group: Any, sent: Sequence[Tensor], received: Sequence[Tensor]) -> None:
    """Swap host tensors with each other rank of a gloo group. This rank's own items are left alone."""
    _wait_for(_post(group, sent, received, group.rank()))


@span("collective")
class DistributedCommunicator(StoreBackedCommunicator):
    """Device tensors go over the device's back end, and host tensors over gloo beside it."""

    def __init__(
        self, topology: Topology, device: torch.device, timeout: float, partition: groups.Partition | None = None
    ) -> None:
        """With a `partition`, it joins only this rank's part, and `topology` counts ranks within that."""
        super().__init__(topology, device, new_call=partition is None)
        self._timeout = timeout
        self._partition = partition
        self._open()

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> None:
        if self._goes_directly(tensor):
            self._start_exchange(tensor, op)()
        else:
            self._checked(dist.all_reduce, tensor, _OPS[op], self._group(tensor))

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        if self._goes_directly(tensor):
            return self._start_exchange(tensor, "sum")
        work = self._checked(dist.all_reduce, tensor, group=self._group(tensor), async_op=True)
        return lambda: self._checked(work.wait)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._checked(dist.broadcast, tensor, group=self._group(tensor), group_src=source)

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        received = sent.new_empty(sum(received_sizes))
        self._checked(dist.all_to_all_single, received, sent, received_sizes, sent_sizes, self._group(sent))
        return received

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Callable[[], None]:
        if sent.is_cpu:
            return self._start_direct(received, sent.chunk(self.topology.world_size))
        work = self._checked(dist.all_to_all_single, received, sent, group=self._group(sent), async_op=True)
        return lambda: self._checked(work.wait)

    def start_all_gather(self, joined: Tensor, part: Tensor) -> Callable[[], None]:
        if part.is_cpu:
            return self._start_direct(joined, [part] * self.topology.world_size)
        pieces = list(joined.chunk(self.topology.world_size))
        work = self._checked(dist.all_gather, pieces, part, group=self._group(part), async_op=True)
        return lambda: self._checked(work.wait)

    def all_gather_object(self, value: T) -> list[T]:
        payloads: list[Any] = [None] * self.topology.world_size
        # Pickled out here, so that a value that cannot be is not mistaken for a lost rank.
        self._checked(dist.all_gather_object, payloads, pickled(value), self._group(None))
        return [self.unpickle(payload) for payload in payloads]

    def broadcast_object(self, value: T, source: int = 0) -> T:
        payloads = [pickled(value if self.topology.rank == source else None)]
        self._checked(dist.broadcast_object_list, payloads, group=self._host(), group_src=source)
        return value if self.topology.rank == source else cast(T, self.unpickle(payloads[0]))

    def gather_object(self, value: T) -> list[T]:
        payloads: list[Any] = [None] * self.topology.world_size if self.topology.rank == 0 else []
        self._checked(dist.gather_object, pickled(value), payloads or None, group=self._group(None), group_dst=0)
        return [self.unpickle(payload) for payload in payloads]

    def scatter_object(self, values: list[T]) -> T:
        own: list[Any] = [None]
        payloads = [pickled(value) for value in values] if self.topology.rank == 0 else None
        self._checked(dist.scatter_object_list, own, payloads, group=self._group(None), group_src=0)
        return cast(T, self.unpickle(own[0]))

    def explain(self, error: BaseException) -> RankLostError | None:
        # From a collective of torch's own engines, or of the user's.
        if type(error) is RuntimeError and "gloo/transport" in str(error) and "Timed out" not in str(error):
            return self.lost()
        return None

    def abandon(self, cause: str) -> None:
        super().abandon(cause)
        # Even if all have failed: they may have stopped at different collectives.
        groups.destroy_groups()

    def _goes_directly(self, tensor: Tensor) -> bool:
        limit = _DIRECT_BYTES.get(self.topology.world_size, 0)
        return tensor.is_cpu and type(tensor) is Tensor and 0 < tensor.nbytes <= limit and tensor.is_contiguous()

    def _start_exchange(self, tensor: Tensor, op: Reduction) -> Callable[[], None]:
        """Send it to every other rank. That is one round on this thread, where gloo's ring takes several on others."""
        rank, tensor = self.topology.rank, tensor.detach()
        parts = [tensor if other == rank else torch.empty_like(tensor) for other in range(self.topology.world_size)]
        works = self._checked(_post, self._group(None), [tensor] * len(parts), parts, rank)

        def wait() -> None:
            self._checked(_wait_for, works)
            # In the ranks' order, so that all get the same bits.
            total = parts[0]
            for number, part in enumerate(parts[1:], start=2):
                total = _COMBINE[op](total, part, out=tensor if number == len(parts) else total)

        return wait

    def _start_direct(self, joined: Tensor, sent: Sequence[Tensor]) -> Callable[[], None]:
        """An all-to-all on this thread. gloo's own sends the same messages, but hands them to another thread."""
        rank, received = self.topology.rank, joined.chunk(len(sent))
        works = self._checked(_post, self._group(None), sent, received, rank)
        received[rank].copy_(sent[rank])
        return lambda: self._checked(_wait_for, works)

    def _open(self) -> None:
        # Weak, since a group's sockets stay open for as long as anything refers to it.
        self._host = weakref.ref(groups.own_group("cpu", self._timeout, self._partition))
        self._device = weakref.ref(groups.own_group(self.device.type, self._timeout, self._partition))

    def _group(self, tensor: Tensor | None) -> dist.ProcessGroup | None:
        if self._host() is None:
            self._open()
        return self._host() if tensor is None or tensor.is_cpu else self._device()

    def _checked(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        try:
            result = collective(*args, **kwargs)
        except RuntimeError as error:
            cause = str(error)
            # NCCL's are as often about the network as about a rank, so they stand unless one is known to have left.
            is_unexplained = isinstance(error, dist.DistBackendError) and self.departure() is None
            if is_unexplained or not any(words in cause.lower() for words in ("connection", "broken pipe")):
                raise
        else:
            heartbeat.beats += 1
            heartbeat.waited += time.perf_counter() - started
            return result
        # Raised out here and with no arguments left, so that no traceback keeps the group open.
        del collective, args, kwargs
        raise self.lost() from RuntimeError(cause)
