"""The small values that the ranks exchange after each update."""

from typing import TypeVar

import numpy as np
import torch

from abreast.distributed.communicator import Communicator, pickled

T = TypeVar("T")
# The room for each rank's value, in 64-bit words, of which the first holds its length.
_WORDS = 512


def exchange(comm: Communicator, value: T) -> list[T]:
    """As `all_gather_object`, which takes two rounds. This takes one if every rank's value is small."""
    topology = comm.topology
    if topology.world_size == 1:
        return [value]
    payload, table = pickled(value), np.zeros((topology.world_size, _WORDS), np.int64)
    table[topology.rank, 0], rows = len(payload), table[:, 1:].view(np.uint8)
    if len(payload) <= rows.shape[1]:
        rows[topology.rank, : len(payload)] = np.frombuffer(payload, np.uint8)
    comm.all_reduce(torch.from_numpy(table))
    if table[:, 0].max() > rows.shape[1]:
        return [comm.unpickle(each) for each in comm.all_gather_object(payload)]
    return [comm.unpickle(row[:length].tobytes()) for row, length in zip(rows, table[:, 0], strict=True)]
