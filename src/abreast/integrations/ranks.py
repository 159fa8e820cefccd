"""The collectives that a script's hooks make, which need not be the same on every rank.

A hook often saves or waits on rank 0 alone, or for some batch indices. So each collective says what it is, and a rank
that has finished its hooks stays to join the saves of those that have not.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from abreast.distributed.communicator import Communicator
from abreast.errors import TrainingError
from abreast.integrations.messages import exchange


class Purpose(IntEnum):
    """Where the ranks' purposes differ, the lowest is served first."""

    SAVE = 0
    BROADCAST = 1
    GATHER = 2
    BARRIER = 3
    FINISH = 4


class Ranks:
    """
    Args:
        comm: All ranks.
        rejoin: Serves the ranks that are still running a sharded model.
        save: Saves a checkpoint, given the value of a `SAVE`. All ranks call it.
    """

    def __init__(self, comm: Communicator, rejoin: Callable[[], None], save: Callable[[Any], None]) -> None:
        self._comm, self._rejoin, self._save = comm, rejoin, save

    def meet(self, purpose: Purpose, value: Any = None) -> dict[int, Any]:
        """The values of the ranks that have come with this purpose, by rank."""
        while True:
            self._rejoin()
            everyones = exchange(self._comm, (int(purpose), value))
            first = min(each for each, _ in everyones)
            values = {rank: theirs for rank, (each, theirs) in enumerate(everyones) if each == first}
            if first == Purpose.SAVE:
                self._save(next(iter(values.values())))
            if first == purpose:
                return values

    def broadcast(self, value: Any, source: int) -> Any:
        own = value if self._comm.topology.rank == source else None
        return self.meet(Purpose.BROADCAST, own).get(source, value)

    def gather(self, value: Any) -> list[Any]:
        values = self.meet(Purpose.GATHER, value)
        if len(values) < self._comm.topology.world_size:
            raise TrainingError(
                f"Only rank(s) {list(values)} have called all_gather or reduce in this hook. Every rank must, so "
                "branch on trainer.global_step, and not on the rank or on batch_idx."
            )
        return list(values.values())
