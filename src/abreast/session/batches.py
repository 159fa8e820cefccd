"""What a hand-written loop iterates over."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from abreast.data.batch import GlobalBatch
from abreast.errors import require_count


class BatchSource(Protocol):
    def batches_until(self, step: int | None, epoch: int | None) -> Iterator[GlobalBatch]: ...

    def steps_per_epoch(self) -> int | None: ...

    def rest_of_epoch(self) -> Iterator[GlobalBatch]: ...


class Batches:
    """A loader's global batches, from where the run stands. `Session.setup_loader` makes it.

    Every rank gets equally many. A global batch is only for passing to `forward_backward`: it holds this rank's
    micro-batches, of which there may be none. `for batch in batches` runs to the end of the current epoch, and
    `len(batches)` is the number of global batches in an epoch.

    Args:
        loader: The user's loader.
        weight: Says what the loss of one of its batches is a mean over.
        source: The Session's side.

    Examples:
        >>> with abreast.Session(global_batch_size=16, seed=0) as run:
        ...     batches = run.setup_loader(DataLoader(dataset, batch_size=4))
        ...     len(dataset), len(batches)
        (64, 4)
    """

    def __init__(self, loader: Iterable[Any], weight: Callable[[Any], Any] | None, source: BatchSource) -> None:
        self.loader, self.weight, self._source = loader, weight, source

    def until(self, *, step: int | None = None, epoch: int | None = None) -> Iterator[GlobalBatch]:
        """Go through the data, epoch after epoch, until either limit is reached or `should_stop` is set.

        Args:
            step: Stop once `run.step` is this. A resumed run counts its earlier steps too.
            epoch: Stop once this many epochs are complete.
        """
        require_count("step", step, 0)
        require_count("epoch", epoch, 0)
        return self._source.batches_until(step, epoch)

    def __iter__(self) -> Iterator[GlobalBatch]:
        return self._source.rest_of_epoch()

    def __len__(self) -> int:
        if (steps := self._source.steps_per_epoch()) is None:
            raise TypeError("The loader has no length, so its number of global batches is not known.")
        return steps

    def __bool__(self) -> bool:
        return True
