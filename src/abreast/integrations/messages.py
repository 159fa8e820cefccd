"""What the ranks tell each other: small values after each update, and that a file is written."""

import os
import time
from collections import Counter
from typing import TypeVar

import numpy as np
import torch

from abreast.distributed.communicator import Communicator, pickled
from abreast.distributed.store import job_store
from abreast.errors import TrainingError
from abreast.session.run_config import RunConfig

T = TypeVar("T")
# The room for each rank's value, in 64-bit words, of which the first holds its length.
_WORDS = 512
# How often each path has been saved to between calls.
_saves: Counter[str] = Counter()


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


def wait_for_save(config: RunConfig, path: str) -> None:
    """After a save between calls, which the script may load next. Rank 0 goes on, since it may have saved alone."""
    if config.job.world_size == 1 or config.remote_launcher() is not None:
        return
    # By its last part, since a script may name the folders above it after the time.
    _saves[name := os.path.basename(os.path.normpath(path))] += 1
    key, deadline = f"saved/{name}/{_saves[name]}", time.monotonic() + config.settings.hang_timeout
    if config.job.rank == 0:
        job_store().set(key, "")
    while not job_store().check([key]):
        if time.monotonic() > deadline:
            raise TrainingError(f"Rank {config.job.rank} is saving to {path}, and rank 0, which writes, is not.")
        time.sleep(0.02)
