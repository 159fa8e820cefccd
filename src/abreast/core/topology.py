"""Where a process stands among the others."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Job:
    """The processes that run together, as a launcher sees them."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    num_nodes: int = 1
    # Who starts these processes: nobody for a lone one, Abreast, or another launcher.
    launcher: Literal["none", "own", "outside"] = "none"
    # The ranks on this node, where the launcher has told. Nodes may differ in it.
    local_size: int | None = None

    @property
    def devices_per_node(self) -> int:
        """The same on every rank."""
        return max(1, self.world_size // self.num_nodes)

    @property
    def ranks_here(self) -> int:
        return self.local_size or self.devices_per_node


@dataclass(frozen=True)
class Topology:
    """How a strategy shares the work among a job's ranks."""

    rank: int = 0
    world_size: int = 1
    # Ranks with the same `data_rank` are given the same micro-batches.
    data_rank: int = 0
    data_size: int = 1
    # Each micro-batch is cut into `slice_count` slices, and this rank runs one of them.
    slice_rank: int = 0
    slice_count: int = 1
    # False where another rank holds this rank's metrics and predictions too.
    reports: bool = True
