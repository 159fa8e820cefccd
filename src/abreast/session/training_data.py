"""The training loader, as a sequence of global batches."""

import itertools
from collections.abc import Callable, Generator
from contextlib import closing

from abreast.data.batch import GlobalBatch
from abreast.data.sharded_loader import ShardedLoader
from abreast.errors import ConfigurationError, warn
from abreast.session.state import LoopPosition, RunState


class TrainingData:
    """
    Args:
        loader: Gives this rank's share of each global batch.
        batch_size: The samples in one of the loader's batches, if that is fixed.
        update_size: K, the loader's batches in one global batch.
    """

    def __init__(
        self, loader: ShardedLoader, batch_size: int | None, update_size: int, state: RunState, position: LoopPosition
    ) -> None:
        self.loader, self.batch_size, self.update_size = loader, batch_size, update_size
        self._state, self._position = state, position
        # As the script made the loader, and in the current epoch. None where the data has no length.
        self.steps_per_epoch = self._steps_in_this_epoch = loader.keep_position(update_size)

    @property
    def steps_into_epoch(self) -> int:
        return self.loader.updates_done

    @property
    def is_at_end_of_epoch(self) -> bool:
        """False where the data has no length."""
        return self.loader.updates_done == self._steps_in_this_epoch

    def announce_epoch(self) -> None:
        """Call `set_epoch` on whatever part of the loader has it."""
        self.loader.announce_epoch(self._state.epoch)

    def rest_of_epoch(self, started: Callable[[int | None], None]) -> Generator[GlobalBatch, None, None]:
        """`started` is told the epoch's length before the first batch. An epoch with no data stops the run."""
        self._position.in_epoch = True
        with closing(self.loader.updates(self._state.epoch, self.update_size)) as batches:
            first = list(itertools.islice(batches, 1))
            if not self.loader.updates_done:
                self._stop_on_empty_epoch()
                return
            self._steps_in_this_epoch = self.loader.count_updates(self.update_size)
            started(self._steps_in_this_epoch)
            yield from itertools.chain(first, batches)

    def end_epoch(self) -> None:
        self._state.epoch += 1
        self._position.in_epoch = self._position.epoch_closed = False
        self.loader.end_epoch()

    def _stop_on_empty_epoch(self) -> None:
        if self._state.epoch == 0:
            raise ConfigurationError(
                "The training loader gave no batches. Check that the dataset is not empty and, with "
                "drop_last=True, that it holds at least one whole batch."
            )
        warn(
            f"Training ends early: the loader gave no batches in epoch {self._state.epoch}. A generator can be read "
            "only once; for more epochs, use a DataLoader or another object that starts again in __iter__."
        )
        self._state.is_stopping, self._position.in_epoch = True, False
