"""The communicator on `torch.distributed`."""

import itertools
import pickle
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from abreast.comm import groups
from abreast.core.communicator import Communicator, Reduction, T
from abreast.core.errors import RankLostError
from abreast.core.topology import Topology

_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
_calls = itertools.count()


class DistributedCommunicator(Communicator):
    """Device tensors go over the device's back end, and host tensors over gloo beside it."""

    def __init__(
        self, topology: Topology, device: torch.device, timeout: float, partition: groups.Partition | None = None
    ) -> None:
        """With a `partition`, it joins only this rank's part, and `topology` counts ranks within that."""
        super().__init__(topology, device)
        self._timeout = timeout
        self._call = next(_calls)
        self._host = weakref.ref(groups.own_group("cpu", timeout, partition))
        self._device = weakref.ref(groups.own_group(device.type, timeout, partition))

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> None:
        self._checked(dist.all_reduce, tensor, _OPS[op], self._group(tensor))

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        work = self._checked(dist.all_reduce, tensor, group=self._group(tensor), async_op=True)
        return lambda: self._checked(work.wait)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._checked(dist.broadcast, tensor, group=self._group(tensor), group_src=source)

    def all_gather_object(self, value: T) -> list[T]:
        payloads: list[Any] = [None] * self.topology.world_size
        # Pickled out here, so that a value that cannot be is not mistaken for a lost rank.
        self._checked(dist.all_gather_object, payloads, pickle.dumps(value), self._host())
        return [pickle.loads(payload) for payload in payloads]

    def broadcast_object(self, value: T, source: int = 0) -> T:
        payloads = [pickle.dumps(value if self.topology.rank == source else None)]
        self._checked(dist.broadcast_object_list, payloads, group=self._host(), group_src=source)
        return value if self.topology.rank == source else cast(T, pickle.loads(payloads[0]))

    def is_first_to(self, key: str) -> bool:
        return groups.is_first_to(f"{self._call}/{key}")

    def _group(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return self._host() if tensor.is_cpu else self._device()

    def _checked(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return collective(*args, **kwargs)
        except RuntimeError as error:
            cause = str(error).lower()
            if "timed out" in cause or "timeout" in cause:
                problem = f"waited {self._timeout:g} s (hang_timeout) for the other ranks"
            elif "connection" in cause or "broken pipe" in cause:
                problem = "lost its connection to another rank"
            else:
                raise
            raise RankLostError(
                f"Rank {dist.get_rank()} {problem}. Every rank must make the same Trainer calls: "
                "look for one under `if trainer.is_global_zero`, or for a rank that is stuck or has exited."
            ) from error
