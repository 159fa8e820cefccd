"""The default group's store and sequence number, and NCCL's grouped calls."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def default_store() -> dist.Store:
    """The store that the default process group was made with."""
    return dist.distributed_c10d._get_default_store()


def count_default_collectives() -> int:
    """A number that grows with each collective of the default group. It stays 0 under a back end that keeps none."""
    group: Any = dist.group.WORLD
    return int(group._get_sequence_number_for_group()) if group is not None and group.name() in ("gloo", "nccl") else 0


def abort_together(groups: Sequence[Any]) -> None:
    """Abort NCCL groups in one call. Ranks that abort them one by one can each wait for the other's next."""
    nccl = groups[0]._get_backend(torch.device("cuda"))
    nccl._group_start()
    for group in groups:
        group.abort()
    nccl._group_end()
