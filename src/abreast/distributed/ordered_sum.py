"""Sums whose rounding does not depend on the number of ranks.

Floating-point addition is not associative, and an all-reduce adds in an order of its own. One process computes
`((a + b) + c) + d`, in the order of its micro-batches. Those go round-robin to the ranks, so the same sum results if
each round's terms are added in rank order.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from abreast.distributed.communicator import Communicator


def identity_of(dtype: torch.dtype) -> complex | float:
    """What a rank with no term sends. Adding +0.0 would turn a sum of -0.0 into +0.0."""
    return complex(-0.0, -0.0) if dtype.is_complex else -0.0


class OrderedSum:
    """A running sum of flat tensors. Each of the N ranks receives 1/N of every term, and keeps 1/N of the sum."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        # The buffers of this round's exchanges, which must live until they have been waited for.
        self._in_flight: list[tuple[Tensor, Callable[[], None]]] = []
        self._received: list[Tensor] = []
        self.part: Tensor | None = None

    def send(self, term: Tensor) -> None:
        """Start to exchange a round's terms, whose length is a multiple of N. A collective.

        It may be called several times in a round, if each rank sends its term once and the identity otherwise.
        """
        self._received.append(received := torch.empty_like(term))
        self._in_flight.append((term, self._comm.start_all_to_all(received, term)))

    def wait(self) -> None:
        """The terms that were sent may be changed after this."""
        while self._in_flight:
            self._in_flight.pop(0)[1]()

    def discard(self) -> None:
        """Forget what has been sent in this round."""
        self.wait()
        self._received.clear()

    def add(self) -> None:
        """Add the round's terms to the sum, in rank order."""
        self.wait()
        if not self._received:
            return
        terms = self._received.pop()
        while self._received:
            terms.add_(self._received.pop())
        first, *others = terms.view(self._comm.topology.world_size, -1)
        if self.part is None:
            self.part = first + others.pop(0) if others else first
        else:
            self.part.add_(first)
        for term in others:
            self.part.add_(term)

    def take_part(self) -> Tensor:
        """This rank's part of the sum. The next term begins a new sum."""
        self.add()
        part, self.part = self.part, None
        assert part is not None
        return part


class RoundSum:
    """The sum of one tensor from each micro-batch. All ranks call `add` once a round, and then `total`.

    Unless it is `ordered`, each rank adds up its own terms, and only the total is a collective.
    """

    def __init__(self, comm: Communicator, like: Tensor, *, ordered: bool) -> None:
        self._comm = comm
        self._own = torch.full_like(like, identity_of(like.dtype), memory_format=torch.contiguous_format)
        self._ordered = OrderedSum(comm) if ordered and comm.topology.world_size > 1 and like.numel() else None

    def add(self, term: Tensor | None) -> None:
        if self._ordered is not None:
            flat = (self._own if term is None else term).reshape(-1)
            self._ordered.add()
            self._ordered.send(functional.pad(flat, (0, -len(flat) % self._comm.topology.world_size)))
        elif term is not None:
            self._own.add_(term)

    def total(self) -> Tensor:
        if self._ordered is None:
            self._comm.all_reduce(self._own)
            return self._own
        part = self._ordered.take_part()
        joined = part.new_empty(len(part) * self._comm.topology.world_size)
        self._comm.start_all_gather(joined, part)()
        return joined[: self._own.numel()].view(self._own.shape)


def in_slots(own: Iterable[float], comm: Communicator) -> list[float]:
    """One number for each round, among zeros for the other ranks. A sum over the ranks then lists all, unrounded."""
    rank, ranks = comm.topology.rank, range(comm.topology.world_size)
    return [number if other == rank else 0.0 for number in own for other in ranks]


def exact_sum(numbers: list[float]) -> float:
    """Rounded once. Python's `sum` rounds differently from one version to the next, and `fsum` refuses inf - inf."""
    return math.fsum(numbers) if all(map(math.isfinite, numbers)) else sum(numbers)
