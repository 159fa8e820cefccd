"""The rows that one call of `across_batch` joins, and their gradients."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.data.batch import MicroBatch
from abreast.distributed.communicator import Communicator
from abreast.errors import TrainingError


class _Entry(NamedTuple):
    """What the other ranks are told of one micro-batch's tensors."""

    key: tuple[int, int]
    weight: float
    shapes: list[torch.Size]
    dtypes: list[torch.dtype]
    require_grad: list[bool]


def _key_of(micro: MicroBatch) -> tuple[int, int]:
    return micro.index, micro.shard_id


class JoinedRows:
    """Every micro-batch's tensors, concatenated in the order of the micro-batches. Creating it is a collective.

    Args:
        own: This rank's micro-batches that made the call, each with its detached tensors. `requires_grad` is kept.
        comm: All ranks.
        device: Where the step computes.
    """

    def __init__(
        self, own: list[tuple[MicroBatch, Sequence[Tensor]]], comm: Communicator, device: torch.device
    ) -> None:
        own = own if comm.topology.reports else []
        described = [
            _Entry(_key_of(m), m.weight, [t.shape for t in ts], [t.dtype for t in ts], [t.requires_grad for t in ts])
            for m, ts in own
        ]
        entries = sorted(itertools.chain(*comm.all_gather_object(described)))
        _require_alike(entries)
        # How many micro-batches made the call, and their total weight.
        self.count, self.weight = len(entries), sum(entry.weight for entry in entries)
        self.require_grad = [any(flags) for flags in zip(*(entry.require_grad for entry in entries), strict=True)]
        self.tensors: list[Tensor] = []
        self._places: dict[tuple[int, int], list[slice]] = {entry.key: [] for entry in entries}
        for column in range(len(self.require_grad)):
            bounds = [0, *itertools.accumulate(entry.shapes[column][0] for entry in entries)]
            for entry, (start, stop) in zip(entries, itertools.pairwise(bounds), strict=True):
                self._places[entry.key].append(slice(start, stop))
            shape, dtype = (bounds[-1], *entries[0].shapes[column][1:]), entries[0].dtypes[column]
            joined = torch.zeros(shape, dtype=dtype, device=device)
            for micro, tensors in own:
                joined[self._places[_key_of(micro)][column]] = tensors[column].detach()
            if comm.topology.world_size > 1 and joined.numel():
                # As bytes, which every back end can add, and of which all but one rank's are zero.
                comm.all_reduce(joined.view(-1).view(torch.uint8))
            self.tensors.append(joined)

    def is_last(self, micro: MicroBatch) -> bool:
        return _key_of(micro) == next(reversed(self._places))

    def places_of(self, micro: MicroBatch) -> list[slice] | None:
        """Where its rows are in each tensor. None if it has not made the call."""
        return self._places.get(_key_of(micro))


def _require_alike(entries: list[_Entry]) -> None:
    def kinds(entry: _Entry) -> list[Any]:
        return [(shape[1:], dtype) for shape, dtype in zip(entry.shapes, entry.dtypes, strict=True)]

    def described(entry: _Entry) -> str:
        tensors = ", ".join(f"{dtype} {tuple(shape)}" for shape, dtype in zip(entry.shapes, entry.dtypes, strict=True))
        return f"{tensors} in batch {entry.key[0]}"

    for entry in entries[1:]:
        if kinds(entry) != kinds(entries[0]):
            raise TrainingError(
                f"across_batch was given {described(entries[0])}, and {described(entry)}. Only the first dimension "
                "may differ: pad or pool the others."
            )


class _WithOwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, own: Tensor, place: slice, backward: Callable[[Tensor], Any]) -> Tensor:
        ctx.own_gradient, ctx.device = backward, own.device
        output = joined.clone()
        output[place] = own
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None, None]:
        own = ctx.own_gradient(gradient)
        return None, own if own is None else own.to(ctx.device), None, None


def with_own_rows(joined: Tensor, own: Tensor, place: slice, backward: Callable[[Tensor], Tensor | None]) -> Tensor:
    """A copy of `joined` with `own` in its place. `backward` maps the copy's gradient to that of `own`."""
    # The others' rows need this pass's gradient even if its own rows need none.
    return _WithOwnRows.apply(joined.detach().requires_grad_(), own, place, backward)  # type: ignore[no-any-return,no-untyped-call]
