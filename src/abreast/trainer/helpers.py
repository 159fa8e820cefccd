"""What a job asks of the Trainer around its steps: small collectives, and logs other than numbers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from abreast.distributed.communicator import Communicator
from abreast.distributed.local import LocalCommunicator
from abreast.errors import ConfigurationError
from abreast.session import SessionCore, collectives
from abreast.session.runtime import watched
from abreast.trainer.attributes import Attributes
from abreast.utils.randomness import CPU
from abreast.utils.spans import span

T = TypeVar("T")


@span("entry")
class Helpers(Attributes):
    """All ranks call the collectives, before or after a Trainer call or in a hook that all of them run."""

    def connect(self) -> None:
        """Start or join the ranks now, for code that needs `torch.distributed` or `seed` before the first call."""
        self.run_config.locate()
        if self.run_config.remote_launcher() is None:
            self.run_config.connect()
        if self.seed is None:
            self.seed = self.broadcast(torch.initial_seed())

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        with self.communicator("barrier") as comm:
            comm.reduce_values([0])

    def broadcast(self, value: T, src: int = 0) -> T:
        """One rank's value, on all ranks.

        Args:
            value: Anything that can be pickled.
            src: The rank whose value it is.
        """
        with self.communicator("broadcast") as comm:
            return collectives.broadcast(comm, value, src, self.world_size)

    @contextmanager
    def one_rank_first(self, *, on_each_node: bool = False) -> Iterator[None]:
        """Rank 0 runs the block, however long it takes, and then the others do. For downloads and caches.

        Args:
            on_each_node: One rank of each node goes first, for files on a disk that the nodes do not share.
        """
        with self.communicator("one_rank_first") as comm:
            is_first = (self.local_rank if on_each_node else self.global_rank) == 0
            with collectives.in_two_turns(comm, goes_first=is_first):
                yield

    @contextmanager
    def communicator(self, purpose: str) -> Iterator[Communicator]:
        """The ranks' collectives, with the watchdog running. Starts the ranks if need be.

        Args:
            purpose: Names the caller in the error for a call from a step, which not all ranks run.
        """
        if self.current_session is not None:
            self._refuse_in_a_step(purpose, "Call it in a hook that all ranks run, such as on_update_end.")
            yield self.current_session.comm
            return
        config = self.run_config
        config.locate()
        alone = config.remote_launcher() is not None or config.job.world_size == 1
        comm = LocalCommunicator(CPU) if alone else config.connect()
        with nullcontext() if alone else watched(comm, config.settings.hang_timeout, self.run_state):
            yield comm

    def log_text(self, name: str, text: str) -> None:
        """Send rank 0's text to the loggers, from a step or a hook.

        Args:
            name: What it is filed under.
            text: The text.
        """
        self._session_for_logging("log_text").output.log_text(name, text)

    def log_image(self, name: str, image: Any) -> None:
        """Send rank 0's image to the loggers, from a step or a hook.

        Args:
            name: What it is filed under.
            image: A tensor or an array with 1, 3 or 4 channels or none, of bytes or of values from 0 to 1.
        """
        self._session_for_logging("log_image").output.log_image(name, image)

    def _session_for_logging(self, method: str) -> SessionCore:
        if self.current_session is None:
            raise ConfigurationError(f"{method} works only during a Trainer call, in its steps and hooks.")
        return self.current_session

    def _refuse_in_a_step(self, purpose: str, way_out: str) -> None:
        session = self.current_session
        if session is not None and session.has_model and session.engine.in_step:
            raise ConfigurationError(
                f"{purpose} needs all ranks and a finished update, and a step or a batch hook has neither. {way_out}"
            )
