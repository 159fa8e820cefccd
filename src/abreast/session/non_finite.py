"""Telling the user about dropped updates, and ending a run that only drops them."""

import itertools
import math
from typing import NamedTuple

from torch import Tensor

from abreast.distributed.communicator import Communicator
from abreast.engine.base import Status, StepResult
from abreast.errors import TrainingError, listed, warn
from abreast.metrics.buffer import MetricBuffer, read_together
from abreast.session.output.observer import Observers
from abreast.utils.spans import span


class _Update(NamedTuple):
    step: int
    epoch: int
    # Each of this rank's micro-batches by its index.
    losses: list[tuple[int, Tensor]]
    # Where in the buffer its steps have logged.
    entries: slice


class NonFiniteGuard:
    """Counts dropped updates, and takes what their steps have logged out of `buffer` again."""

    def __init__(self, comm: Communicator, buffer: MetricBuffer, observers: Observers, most_in_a_row: int) -> None:
        self._comm, self._buffer, self._observers, self._most_in_a_row = comm, buffer, observers, most_in_a_row
        self.in_a_row = 0
        self.dropped = 0
        self._undecided: list[tuple[_Update, Tensor, Tensor | None]] = []

    def record(self, result: StepResult, step: int, epoch: int, logged_before: int) -> None:
        """`logged_before` is how many entries the buffer had before the update."""
        if result.dropped is None and result.status is not Status.NON_FINITE:
            if result.status is Status.STEPPED:
                self.in_a_row = 0
            return
        losses = [(micro.index, loss) for micro, loss in result.local_losses]
        update = _Update(step, epoch, losses, slice(logged_before, len(self._buffer.entries)))
        if result.dropped is not None:
            self._undecided.append((update, result.dropped, result.overflowed))
            return
        # One bad batch must not turn the epoch's means to NaN either.
        del self._buffer.entries[update.entries]
        self._count(update)

    @span("device")
    def catch_up(self) -> None:
        """Learn what the device has dropped. A collective, to be called before the buffer is read."""
        if not self._undecided:
            return
        (updates, drops, overflows), self._undecided = zip(*self._undecided, strict=True), []
        flags = read_together([*drops, *(d if o is None else o for d, o in zip(drops, overflows, strict=True))])
        verdicts, entries = flags[: len(drops)], self._buffer.entries
        end = len(entries)
        for update, dropped in zip(updates[::-1], verdicts[::-1], strict=True):
            if dropped:
                of_hooks = [entry for entry in entries[update.entries.stop : end] if math.isfinite(entry[1])]
                entries[update.entries.start : end] = of_hooks
            end = update.entries.start
        for update, dropped, overflowed in zip(updates, verdicts, flags[len(drops) :], strict=True):
            if dropped:
                self._count(update)
            elif not overflowed:
                self.in_a_row = 0

    def _count(self, update: _Update) -> None:
        self.in_a_row += 1
        self.dropped += 1
        place, cause = f"step {update.step} (epoch {update.epoch})", self._cause(update)
        self._observers.emit("dropped", step=update.step, cause=cause)
        if self.in_a_row >= self._most_in_a_row:
            raise TrainingError(
                f"The gradient was non-finite in {self.in_a_row} update(s) in a row, the last at {place}: "
                f"{cause}. None of them reached the weights. Check the data and the learning rate, or raise "
                "max_non_finite_steps."
            )
        warn(f"Dropped the update at {place}, whose gradient is non-finite: {cause}.")

    def _cause(self, update: _Update) -> str:
        rank = self._comm.topology.rank
        own = [(index, rank, float(loss.cpu())) for index, loss in update.losses]
        losses = sorted(itertools.chain(*self._comm.all_gather_object(own)))
        culprits = [
            f"micro-batch {index} on rank {rank} has a loss of {loss}"
            for index, rank, loss in losses
            if not math.isfinite(loss)
        ]
        if culprits:
            return listed(culprits, 3)
        return f"it arose in the backward pass of micro-batch {listed(sorted({loss[0] for loss in losses}))}"
