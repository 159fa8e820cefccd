"""The few collectives that everything above the strategy is built on."""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from abreast._compat.tensors import STORAGE_LOADER
from abreast.config import Topology
from abreast.errors import AbreastError
from abreast.utils.spans import span

T = TypeVar("T")
Reduction = Literal["sum", "min", "max"]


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
    """All ranks call the same collectives in the same order. Tensors may be on the CPU or on `device`."""

    def __init__(self, topology: Topology, device: torch.device) -> None:
        self.topology = topology
        self.device = device

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> None:
        """Reduce in place. Every rank ends with the same bits."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrite `tensor` with that of the rank `source`."""

    @abstractmethod
    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""

    def unpickle(self, payload: bytes | memoryview) -> Any:
        """Another rank's value. A tensor from that rank's GPU arrives on this rank's device."""
        return _Unpickler(payload, self.device).load()

    def broadcast_object(self, value: T, source: int = 0) -> T:
        return self.all_gather_object(value)[source]

    def gather_object(self, value: T) -> list[T]:
        """On rank 0, every rank's value. What the others get has no meaning."""
        return self.all_gather_object(value)

    def scatter_object(self, values: list[T]) -> T:
        """This rank's item of rank 0's list."""
        return self.broadcast_object(values)[self.topology.rank]

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. All ranks get its result, or raise its error."""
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
        """Begin an in-place sum, and return the function that waits for it."""
        self.all_reduce(tensor)
        return lambda: None

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        """`sent` is flat, with a part for each rank in order. Returns the parts that the ranks sent this one."""
        everyones = self.all_gather_object([part.to("cpu", copy=True) for part in sent.split(sent_sizes)])
        return torch.cat([parts[self.topology.rank] for parts in everyones]).to(sent.device)

    def is_first_to(self, key: str) -> bool:
        """True on one rank only among those that ask with this key. Not a collective."""
        return self.topology.rank == 0

    def abandon(self, cause: str) -> None:  # noqa: B027 (optional)
        """This rank leaves the call because of an error. Release the ranks that wait for it."""

    def explain(self, error: BaseException) -> Exception | None:
        """A clearer error to raise in place of one of the back end's own."""
        return None

    def reduce_values(self, values: Sequence[float], op: Reduction = "sum") -> list[float]:
        """Reduce numbers on the host, so that no rank waits for its device."""
        if self.topology.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        self.all_reduce(tensor, op)
        return tensor.tolist()

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Every rank's rows, joined in rank order. Ranks may have different numbers of them."""
        rank = self.topology.rank
        own = [len(rows) if other == rank else 0 for other in range(self.topology.world_size)]
        counts = [int(count) for count in self.reduce_values(own)]
        joined = rows.new_zeros(sum(counts), *rows.shape[1:])
        joined.narrow(0, sum(counts[:rank]), len(rows)).copy_(rows)
        if joined.numel():
            self.all_reduce(joined)
        return joined
