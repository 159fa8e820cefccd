"""ZeRO's flat pieces of parameters, and the way back to full parameters. Nothing here imports DeepSpeed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast._compat.deepspeed import is_deepspeed_attribute
from abreast.distributed.communicator import Communicator


class Piece(NamedTuple):
    """A run of a parameter's values, which may be empty."""

    start: int
    values: Tensor


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_tensor")


def shape_of(parameter: Any) -> torch.Size:
    return torch.Size(parameter.ds_shape if is_partitioned(parameter) else parameter.shape)


@contextmanager
def shapes_shown(module: nn.Module) -> Iterator[None]:
    """Partitioned parameters have their own shapes, and no values. Weight decay is often grouped by `ndim`."""
    empty = [(p, p.data) for p in module.parameters() if is_partitioned(p) and not p.numel()]
    for parameter, data in empty:
        parameter.data = data.new_zeros(()).expand(shape_of(parameter))
    try:
        yield
    finally:
        for parameter, data in empty:
            parameter.data = data


def piece_within(parameter: Any, partition: Tensor) -> Piece:
    """At stage 3: a tensor of the size of the parameter's partition, without its padding."""
    start = min(parameter.ds_zero_partition_rank * partition.numel(), parameter.ds_numel)
    return Piece(start, partition.detach().view(-1)[: parameter.ds_numel - start])


def joined(piece: Piece, shape: torch.Size, comm: Communicator) -> Tensor:
    """The full tensor, from every rank's piece. A collective."""
    full = piece.values.new_zeros(shape.numel(), device=comm.device)
    full.narrow(0, piece.start, len(piece.values)).copy_(piece.values)
    comm.all_reduce(full)
    return full.view(shape)


def full_value(parameter: Any, comm: Communicator) -> Tensor:
    if not is_partitioned(parameter):
        return parameter.detach()  # type: ignore[no-any-return]
    return joined(piece_within(parameter, parameter.ds_tensor), shape_of(parameter), comm)


def unpartition(module: nn.Module, comm: Communicator) -> None:
    for parameter in module.parameters():
        if is_partitioned(parameter):
            parameter.data = full_value(parameter, comm)
            remove_marks(parameter)


def remove_marks(owner: nn.Module | Tensor) -> None:
    """Take off what DeepSpeed has set on a layer or a parameter."""
    for name, value in list(vars(owner).items()):
        if is_deepspeed_attribute(name, value):
            del vars(owner)[name]
