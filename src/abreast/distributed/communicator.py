"""The few collectives that everything above the strategy is built on."""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

import cloudpickle
import torch
from torch import Tensor

from abreast._compat.tensors import STORAGE_LOADER
from abreast.config import Topology
from abreast.errors import AbreastError
from abreast.utils.spans import span

T = TypeVar("T")
Reduction = Literal["sum", "min", "max"]
_SCALARS = torch.float32, torch.float64, torch.bfloat16, torch.int64


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Libraries make the class of a step's output inside a function, where no other rank can import it.
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return pickle.loads, (cloudpickle.dumps(value),)
        # torch would write a whole file for it, which takes longer than the message.
        if (
            type(value) is Tensor
            and value.is_cpu
            and value.dtype in _SCALARS
            and not (value.ndim or value.requires_grad)
        ):
            return _scalar, (value.item(), value.dtype)
        return NotImplemented


def _scalar(value: complex, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


def pickled(value: Any) -> bytes:
    """What `Communicator.unpickle` reads."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: bytes | memoryview, device: torch.device) -> None:
        super().__init__(io.BytesIO(payload))
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == STORAGE_LOADER:
            return lambda content: torch.load(io.BytesIO(content), self._place, weights_only=False)
        return super().find_class(module, name)

    def _place(self, storage: Any, location: str) -> Any:
        return storage.to(device=self._device) if location.startswith("cuda") else None


@span("collective")
class Communicator(ABC):
    """The collectives of a job's ranks.

    All ranks call the same collectives in the same order. Tensors may be on the CPU or on `device`. A plug-in
    implements `all_reduce`, `broadcast` and `all_gather_object`. The other methods are built on those three, and may be
    overridden for speed.

    Args:
        topology: This rank's place among the ranks.
        device: The device that this rank computes on.

    Examples:
        >>> class OneRank(abreast.strategies.Communicator):
        ...     def all_reduce(self, tensor, op="sum"): ...
        ...     def broadcast(self, tensor, source=0): ...
        ...     def all_gather_object(self, value):
        ...         return [value]
        >>> comm = OneRank(abreast.strategies.Topology(), torch.device("cpu"))
        >>> comm.on_first_rank(lambda: "made by rank 0")
        'made by rank 0'
    """

    def __init__(self, topology: Topology, device: torch.device) -> None:
        self.topology = topology
        self.device = device

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> None:
        """Reduce a tensor over all ranks, in place. Every rank must end with the same bits.

        Args:
            tensor: It has the same shape and dtype on all ranks.
            op: "sum", "min" or "max".
        """

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrite a tensor with one rank's values.

        Args:
            tensor: It has the same shape and dtype on all ranks.
            source: The rank whose values are sent.
        """

    @abstractmethod
    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, in rank order.

        Args:
            value: Anything that can be pickled.
        """

    def unpickle(self, payload: bytes | memoryview) -> Any:
        """Rebuild another rank's value. A tensor from that rank's GPU arrives on this rank's device.

        Args:
            payload: What `pickle.dumps` gave on that rank.
        """
        return _Unpickler(payload, self.device).load()

    def broadcast_object(self, value: T, source: int = 0) -> T:
        """Return one rank's value on all ranks.

        Args:
            value: Anything that can be pickled. Only the source's counts.
            source: The rank whose value is sent.
        """
        return self.all_gather_object(value)[source]

    def gather_object(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, in rank order. The result on other ranks is unspecified.

        Args:
            value: Anything that can be pickled.
        """
        return self.all_gather_object(value)

    def scatter_object(self, values: list[T]) -> T:
        """Return this rank's item of rank 0's list.

        Args:
            values: On rank 0, one item for each rank. Ignored on the other ranks.
        """
        return self.broadcast_object(values)[self.topology.rank]

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Run a function on rank 0 only. All ranks return its result, or raise its `AbreastError`.

        Args:
            work: A function with no arguments, whose result can be pickled. It must not call a collective.
        """
        outcome: tuple[Any, AbreastError | None] = None, None
        if self.topology.rank == 0:
            try:
                outcome = work(), None
            except AbreastError as error:
                outcome = None, error
        result, failure = self.broadcast_object(outcome)
        if failure is not None:
            raise failure
        return cast(T, result)

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Start an in-place sum over the ranks, and return a function that waits for it.

        Args:
            tensor: It must not be read or changed until that function has returned.
        """
        self.all_reduce(tensor)
        return lambda: None

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        """Send a part of a tensor to each rank. Returns the parts that this rank receives, concatenated in rank order.

        Args:
            sent: A flat tensor with one part for each rank, in rank order.
            sent_sizes: The number of elements for each rank.
            received_sizes: The number of elements from each rank.
        """
        everyones = self.all_gather_object([part.to("cpu", copy=True) for part in sent.split(sent_sizes)])
        return torch.cat([parts[self.topology.rank] for parts in everyones]).to(sent.device)

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Callable[[], None]:
        """Start an `all_to_all` of equal parts, and return a function that waits for it.

        Args:
            received: Gets this rank's part from each rank, in rank order.
            sent: A flat tensor of the same size. It must not be changed until that function has returned.
        """
        sizes = [len(sent) // self.topology.world_size] * self.topology.world_size
        received.copy_(self.all_to_all(sent, sizes, sizes))
        return lambda: None

    def start_all_gather(self, joined: Tensor, part: Tensor) -> Callable[[], None]:
        """Start to join the ranks' flat tensors in rank order, and return a function that waits for it.

        Args:
            joined: Gets the result.
            part: It has the same size on all ranks, and must not be changed until that function has returned.
        """
        return self.start_all_to_all(joined, part.repeat(self.topology.world_size))

    def is_first_to(self, key: str) -> bool:
        """Return True on exactly one of the ranks that ask with this key. Not a collective.

        Args:
            key: A name for the thing that only one rank should do.
        """
        return self.topology.rank == 0

    def abandon(self, cause: str) -> None:  # noqa: B027 (optional)
        """Release the ranks that wait for this rank, which is leaving the call because of an error. Not a collective.

        Args:
            cause: The error as text, for the other ranks to show.
        """

    def explain(self, error: BaseException) -> Exception | None:
        """Return a clearer error to raise in place of the back end's, or None to keep the original.

        Args:
            error: The exception that ends the call.
        """
        return None

    def reduce_values(self, values: Sequence[float], op: Reduction = "sum") -> list[float]:
        """Reduce numbers over all ranks, in float64 and on the host, so that no rank waits for its device.

        Args:
            values: Equally many on each rank.
            op: "sum", "min" or "max".
        """
        if self.topology.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        self.all_reduce(tensor, op)
        return tensor.tolist()

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Return every rank's rows, concatenated in rank order and without gradients.

        Args:
            rows: This rank's tensor. Only its first dimension may differ between ranks.
        """
        rank = self.topology.rank
        own = [len(rows) if other == rank else 0 for other in range(self.topology.world_size)]
        counts = [int(count) for count in self.reduce_values(own)]
        joined = rows.new_zeros(sum(counts), *rows.shape[1:])
        joined.narrow(0, sum(counts[:rank]), len(rows)).copy_(rows)
        if joined.numel():
            self.all_reduce(joined)
        return joined
