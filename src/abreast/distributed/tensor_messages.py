"""An all-to-all of nested values, whose tensors stay on their device."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.distributed.communicator import Communicator
from abreast.utils.nested import leaves, map_leaves


class _Described:
    """Stands for a tensor in the message between the hosts."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype
        self.size = math.prod(self.shape) * self.dtype.itemsize


def exchange(values: Sequence[Any], comm: Communicator) -> list[Any]:
    """Give each rank its value, and return what each has for this rank. Tensors arrive on `comm.device`, detached."""
    outlines = [
        map_leaves(lambda leaf: _Described(leaf) if isinstance(leaf, Tensor) else leaf, each) for each in values
    ]
    everyones = comm.all_gather_object(outlines)
    coming = [each[comm.topology.rank] for each in everyones]
    if not any(map(_bytes_in, itertools.chain(*everyones))):
        received = torch.empty(0, dtype=torch.uint8, device=comm.device)
    else:
        tensors = [
            leaf.detach().to(comm.device).contiguous() for leaf in leaves(list(values)) if isinstance(leaf, Tensor)
        ]
        empty = torch.empty(0, dtype=torch.uint8, device=comm.device)
        sent = torch.cat([empty, *(tensor.view(-1).view(torch.uint8) for tensor in tensors if tensor.numel())])
        received = comm.all_to_all(sent, list(map(_bytes_in, outlines)), list(map(_bytes_in, coming)))
    pieces = iter(received.split([leaf.size for leaf in leaves(coming) if isinstance(leaf, _Described)]))

    def filled(leaf: Any) -> Any:
        if not isinstance(leaf, _Described):
            return leaf
        # A copy, since a view as a wider type must be aligned.
        tensor, piece = torch.empty(leaf.shape, dtype=leaf.dtype, device=comm.device), next(pieces)
        if leaf.size:
            tensor.view(-1).view(torch.uint8).copy_(piece)
        return tensor

    return [map_leaves(filled, each) for each in coming]


def _bytes_in(outline: Any) -> int:
    return sum(leaf.size for leaf in leaves(outline) if isinstance(leaf, _Described))
