"""`Module.all_gather`: every rank's rows, with gradients, though some ranks may have no micro-batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast.distributed.communicator import Communicator
from abreast.errors import TrainingError
from abreast.parallel.negotiator import CollectiveNegotiator
from abreast.parallel.requests import ORDER_MAX, Decision, Kind, Request


class GatheredRows:
    """Negotiates each gather and its backward pass, and serves the other ranks' gathers."""

    def __init__(self, comm: Communicator, negotiator: CollectiveNegotiator) -> None:
        self._comm = comm
        self.negotiator = negotiator
        # The shape and type of each gather in this round, by the clock at which it was made.
        self._made: dict[int, tuple[torch.Size, torch.dtype]] = {}
        # Of the latest gather: each rank's number of rows, and the ranks whose rows are of a padding batch.
        self._counts: list[int] = []
        self._padding_ranks: set[int] = set()
        negotiator.servers[Kind.ROWS_FORWARD] = self._serve_forward
        negotiator.servers[Kind.ROWS_BACKWARD] = self._serve_backward

    def gather(self, rows: Tensor, *, is_padding: bool) -> Tensor:
        """A padding batch's rows reach only the other padding batches, whose code may count on its own being there."""
        self.negotiator.negotiate(Request(Kind.ROWS_FORWARD))
        joined = _gather_with_gradients(rows, self, is_padding)
        if is_padding or not self._padding_ranks:
            return joined
        return torch.cat(
            [part for rank, part in enumerate(joined.split(self._counts)) if rank not in self._padding_ranks]
        )

    def exchange(self, rows: Tensor | None, is_padding: bool = False) -> tuple[Tensor, int]:
        """All rows, and where this rank's start."""
        comm = self._comm
        kinds = comm.all_gather_object(None if rows is None else (rows.shape, rows.dtype, is_padding))
        present = {rank: kind[:2] for rank, kind in enumerate(kinds) if kind is not None}
        self._padding_ranks = {rank for rank, kind in enumerate(kinds) if kind is not None and kind[2]}
        (first, (shape, dtype)), *others = present.items()
        for rank, (other_shape, other_dtype) in others:
            if (other_shape[1:], other_dtype) != (shape[1:], dtype):
                raise TrainingError(
                    f"all_gather was given {dtype} {tuple(shape)} on rank {first} and {other_dtype} "
                    f"{tuple(other_shape)} on rank {rank}. Only the first dimension may differ: pad the others."
                )
        counts = self._counts = [0 if kind is None else kind[0][0] for kind in kinds]
        joined = torch.zeros(sum(counts), *shape[1:], dtype=dtype, device=comm.device)
        start = sum(counts[: comm.topology.rank])
        if rows is not None:
            joined.narrow(0, start, len(rows)).copy_(rows)
        if joined.numel():
            # As bytes, which every back end can add, and of which all but one rank's are zero.
            comm.all_reduce(joined.view(-1).view(torch.uint8))
        self._made[self.negotiator.clock] = joined.shape, dtype
        return joined, start

    def sum_gradients(self, gradient: Tensor, made_at: int) -> Tensor:
        self.negotiator.negotiate(Request(Kind.ROWS_BACKWARD, ORDER_MAX - made_at))
        total = gradient.to(self._comm.device, copy=True, memory_format=torch.contiguous_format)
        self._comm.all_reduce(total)
        return total

    def _serve_forward(self, decision: Decision) -> None:
        self.exchange(None)

    def _serve_backward(self, decision: Decision) -> None:
        shape, dtype = self._made[ORDER_MAX - decision.request.order]
        self._comm.all_reduce(torch.zeros(shape, dtype=dtype, device=self._comm.device))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gathered: GatheredRows, is_padding: bool) -> Tensor:
        joined, start = gathered.exchange(rows, is_padding)
        ctx.rest = gathered, gathered.negotiator.clock, start, len(rows)
        return joined.to(rows.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gathered, made_at, start, count = ctx.rest
        return gathered.sum_gradients(gradient, made_at).narrow(0, start, count).to(gradient.device), None, None


_gather_with_gradients: Callable[[Tensor, GatheredRows, bool], Tensor] = _Gather.apply
