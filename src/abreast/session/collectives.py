"""The small collectives that a Session and a Trainer offer to scripts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError, RankLostError
from abreast.utils.heartbeat import heartbeat

T = TypeVar("T")


def broadcast(comm: Communicator, value: T, src: int, world_size: int) -> T:
    """`world_size` is the job's, whose ranks may not have been started yet."""
    if src not in range(world_size):
        raise ConfigurationError(f"broadcast's src is {src!r}, and the ranks are 0 to {world_size - 1}.")
    return comm.broadcast_object(value, src) if comm.topology.world_size > 1 else value


@contextmanager
def in_two_turns(comm: Communicator, *, goes_first: bool) -> Iterator[None]:
    """The ranks that go first run the block, however long it takes, and then the others do."""
    if not goes_first:
        _go_on_unless_failed(comm)
        yield
        return
    try:
        with heartbeat.busy("running a block first"):
            yield
    except Exception as error:
        comm.all_gather_object(f"{type(error).__name__}: {error}")
        raise
    _go_on_unless_failed(comm)


def _go_on_unless_failed(comm: Communicator) -> None:
    failures: list[str | None] = comm.all_gather_object(None)
    for rank, failure in enumerate(failures):
        if failure is not None:
            raise RankLostError(f"Rank {rank} ran the block first, and failed with {failure}")
