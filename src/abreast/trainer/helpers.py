"""What a job asks of the Trainer around its steps: small collectives, and logs other than numbers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from abreast.distributed.communicator import Communicator
from abreast.distributed.local import LocalCommunicator
from abreast.errors import ConfigurationError, RankLostError
from abreast.loggers.images import as_pixels
from abreast.trainer.attributes import Attributes
from abreast.trainer.call import watched
from abreast.trainer.module import Module
from abreast.utils.heartbeat import heartbeat
from abreast.utils.randomness import CPU

if TYPE_CHECKING:
    from abreast.launch.launcher import Launcher
    from abreast.trainer.call import Call

T = TypeVar("T")


class Helpers(Attributes):
    """All ranks call the collectives, before or after a Trainer call or in a hook that all of them run."""

    _call: "Call | None" = None

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        with self._ranks_at_hand("barrier") as comm:
            comm.reduce_values([0])

    def broadcast(self, value: T, src: int = 0) -> T:
        """The value of the rank `src`: anything that can be pickled."""
        if src not in range(self.world_size):
            raise ConfigurationError(f"broadcast's src is {src!r}, and the ranks are 0 to {self.world_size - 1}.")
        with self._ranks_at_hand("broadcast") as comm:
            return comm.broadcast_object(value, src) if comm.topology.world_size > 1 else value

    @contextmanager
    def one_rank_first(self, *, on_each_node: bool = False) -> Iterator[None]:
        """Rank 0 runs the block, however long it takes, and then the others do. For downloads and caches.

        Args:
            on_each_node: One rank of each node goes first, for files on a disk that the nodes do not share.
        """
        with self._ranks_at_hand("one_rank_first") as comm:
            if (self.local_rank if on_each_node else self.global_rank) != 0:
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

    def log_text(self, name: str, text: str) -> None:
        """In a step or a hook. Rank 0's goes to the loggers."""
        self._log_other("log_text", name, str(text))

    def log_image(self, name: str, image: Any) -> None:
        """Likewise: a tensor or an array with 1, 3 or 4 channels or none, of bytes or of values from 0 to 1."""
        self._log_other("log_image", name, as_pixels(image))

    def _log_other(self, method: str, name: str, value: Any) -> None:
        if self._call is None:
            raise ConfigurationError(f"{method} works only during a Trainer call, in its steps and hooks.")
        if self._call.loggers is not None and not self.sanity_checking:
            self._call.loggers.tell(method, name, value, step=self.global_step)

    @contextmanager
    def _ranks_at_hand(self, purpose: str) -> Iterator[Communicator]:
        if self._call is not None:
            self._refuse_in_a_step(purpose, "Call it in a hook that all ranks run, such as on_update_end.")
            yield self._call.comm
            return
        self._locate(None)
        alone = self._launcher_of_calls() is not None or self._job.world_size == 1
        comm = LocalCommunicator(CPU) if alone else self.strategy.connect(self._job, self._settings)
        with nullcontext() if alone else watched(comm, self._settings.hang_timeout, self._progress):
            yield comm

    def _refuse_in_a_step(self, purpose: str, way_out: str) -> None:
        run = None if self.model is None else self.model._services
        if run is not None and run.in_step:
            raise ConfigurationError(
                f"{purpose} needs all ranks and a finished update, and a step or a batch hook has neither. {way_out}"
            )

    def _locate(self, model: Module | None) -> None:
        raise NotImplementedError

    def _launcher_of_calls(self) -> "Launcher | None":
        raise NotImplementedError


def _go_on_unless_failed(comm: Communicator) -> None:
    failures: list[str | None] = comm.all_gather_object(None)
    for rank, failure in enumerate(failures):
        if failure is not None:
            raise RankLostError(f"Rank {rank} ran the block first, and failed with {failure}")
