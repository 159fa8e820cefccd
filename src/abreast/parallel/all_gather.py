"""`Module.all_gather`: every rank's rows, with gradients, though some ranks may have no micro-batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from abreast.distributed.communicator import Communicator
from abreast.errors import TrainingError
from abreast.parallel.negotiator import ORDER_MAX, CollectiveNegotiator, Decision, Kind, Request
from abreast.parallel.users_code import names_used_by


def gathers(module: nn.Module, declared: bool | None) -> bool:
    """Idle ranks must know beforehand that they will be needed, and that costs a message in each round."""
    if declared is not None:
        return declared
    return "all_gather" in names_used_by(module)


class GatheredRows:
    def __init__(self, comm: Communicator, negotiator: CollectiveNegotiator) -> None:
        self._comm = comm
        self._negotiator = negotiator
        # The shape and type of each gather in this round, by the clock at which it was made.
        self._made: dict[int, tuple[torch.Size, torch.dtype]] = {}
        negotiator.servers[Kind.ROWS_FORWARD] = self._serve_forward
        negotiator.servers[Kind.ROWS_BACKWARD] = self._serve_backward
        self.gather: Callable[[Tensor], Tensor] = torch.compiler.disable(self._gather)

    def _gather(self, rows: Tensor) -> Tensor:
        self._negotiator.negotiate(Request(Kind.ROWS_FORWARD))
        return _gather_with_gradients(rows, self)

    def _exchange(self, rows: Tensor | None) -> tuple[Tensor, int]:
        """All rows, and where this rank's start."""
        comm = self._comm
        kinds = comm.all_gather_object(None if rows is None else (rows.shape, rows.dtype))
        present = {rank: kind for rank, kind in enumerate(kinds) if kind is not None}
        (first, (shape, dtype)), *others = present.items()
        for rank, (other_shape, other_dtype) in others:
            if (other_shape[1:], other_dtype) != (shape[1:], dtype):
                raise TrainingError(
                    f"all_gather was given {dtype} {tuple(shape)} on rank {first} and {other_dtype} "
                    f"{tuple(other_shape)} on rank {rank}. Only the first dimension may differ: pad the others."
                )
        counts = [0 if kind is None else kind[0][0] for kind in kinds]
        joined = torch.zeros(sum(counts), *shape[1:], dtype=dtype, device=comm.device)
        start = sum(counts[: comm.topology.rank])
        if rows is not None:
            joined.narrow(0, start, len(rows)).copy_(rows)
        if joined.numel():
            # As bytes, which every back end can add, and of which all but one rank's are zero.
            comm.all_reduce(joined.view(-1).view(torch.uint8))
        self._made[self._negotiator.clock] = joined.shape, dtype
        return joined, start

    def _sum_gradients(self, gradient: Tensor, made_at: int) -> Tensor:
        self._negotiator.negotiate(Request(Kind.ROWS_BACKWARD, ORDER_MAX - made_at))
        total = gradient.to(self._comm.device, copy=True, memory_format=torch.contiguous_format)
        self._comm.all_reduce(total)
        return total

    def _serve_forward(self, decision: Decision) -> None:
        self._exchange(None)

    def _serve_backward(self, decision: Decision) -> None:
        shape, dtype = self._made[ORDER_MAX - decision.request.order]
        self._comm.all_reduce(torch.zeros(shape, dtype=dtype, device=self._comm.device))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gathered: GatheredRows) -> Tensor:
        joined, start = gathered._exchange(rows)
        ctx.rest = gathered, gathered._negotiator.clock, start, len(rows)
        return joined.to(rows.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gathered, made_at, start, count = ctx.rest
        return gathered._sum_gradients(gradient, made_at).narrow(0, start, count).to(gradient.device), None


_gather_with_gradients: Callable[[Tensor, GatheredRows], Tensor] = _Gather.apply
