"""The communicator on Horovod's own collectives."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import horovod.torch as hvd
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import Tensor

from abreast.config import Topology
from abreast.distributed.communicator import Reduction, T, pickled
from abreast.distributed.store import StoreBackedCommunicator
from abreast.utils.heartbeat import heartbeat
from abreast.utils.spans import span

_OPS = {"sum": hvd.Sum, "min": hvd.Min, "max": hvd.Max}
_POLL_SECONDS = 5e-5
_SECONDS_BETWEEN_LOOKS = 0.25


@span("collective")
class HorovodCommunicator(StoreBackedCommunicator):
    def __init__(self, topology: Topology, device: torch.device) -> None:
        super().__init__(topology, device)
        self._in_flight: Counter[str] = Counter()

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> None:
        # Horovod sends bytes, but does not add them.
        reduced = tensor.int() if tensor.dtype == torch.uint8 else tensor
        self._in_place(hvd.allreduce_async_, op, reduced, op=_OPS[op])()
        if reduced is not tensor:
            tensor.copy_(reduced)

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        return self._in_place(hvd.allreduce_async_, "sum", tensor, op=hvd.Sum)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._in_place(hvd.broadcast_async_, f"from {source}", tensor, root_rank=source)()

    def all_gather_object(self, value: T) -> list[T]:
        payload = pickled(value)
        own = torch.frombuffer(bytearray(len(payload).to_bytes(8, "little") + payload), dtype=torch.uint8)
        rest = memoryview(self._wait(hvd.allgather_async(own, name=f"abreast/{self.call}/objects")).numpy())
        values = []
        while len(rest):
            end = 8 + int.from_bytes(rest[:8], "little")
            values.append(self.unpickle(rest[8:end]))
            rest = rest[end:]
        return values

    def _in_place(self, start: Callable[..., int], kind: str, tensor: Tensor, **options: Any) -> Callable[[], None]:
        tensor = tensor.detach()
        if not tensor.numel():
            return lambda: None
        # Horovod has no bfloat16.
        sent = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        sent = sent.contiguous()
        # Ranks are matched by name. Names that come back with the same shape skip Horovod's negotiation.
        kind = f"abreast/{self.call}/{kind}/{sent.device.type}/{sent.dtype}/{sent.numel()}"
        self._in_flight[kind] += 1
        handle = start(sent.view(-1), name=f"{kind}/{self._in_flight[kind]}", **options)

        def wait() -> None:
            self._wait(handle)
            self._in_flight[kind] -= 1
            if sent is not tensor:
                tensor.copy_(sent)

        return wait

    def _wait(self, handle: int) -> Any:
        # Horovod's own wait holds the interpreter's lock, and cannot be called off when a rank has left.
        started = time.monotonic()
        next_look = started + _SECONDS_BETWEEN_LOOKS
        while not hvd.poll(handle):
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > next_look:
                next_look += _SECONDS_BETWEEN_LOOKS
                if self.departure() is not None and not hvd.poll(handle):
                    raise self.lost()
        heartbeat.beats += 1
        heartbeat.waited += time.monotonic() - started
        try:
            return hvd.synchronize(handle)
        except HorovodInternalError as error:
            raise self.lost() from error
