"""Telling the user about dropped updates, and ending a run that only drops them."""

import itertools
import math
from typing import NamedTuple

from torch import Tensor

from abreast.engine.base import Status, StepResult
from abreast.errors import TrainingError, listed, warn
from abreast.metrics.buffer import MetricBuffer, read_together
from abreast.session.run import Run


class _Update(NamedTuple):
    step: int
    epoch: int
    # Each of this rank's micro-batches by its index.
    losses: list[tuple[int, Tensor]]
    # Where in the ledger its steps have logged.
    entries: slice


class NonFiniteGuard:
    def __init__(self, run: Run, buffer: MetricBuffer) -> None:
        self._run, self._buffer = run, buffer
        self.in_a_row = 0
        self.dropped = 0
        self._undecided: list[tuple[_Update, Tensor, Tensor | None]] = []

    def record(self, outcome: StepResult, logged_before: int) -> None:
        """Call before `global_step` advances."""
        if outcome.dropped is None and outcome.status is not Status.NON_FINITE:
            if outcome.status is Status.STEPPED:
                self.in_a_row = 0
            return
        progress, losses = self._run.progress, [(micro.index, loss) for micro, loss in outcome.local_losses]
        update = _Update(progress.global_step, progress.epoch, losses, slice(logged_before, len(self._buffer.entries)))
        if outcome.dropped is not None:
            self._undecided.append((update, outcome.dropped, outcome.overflowed))
            return
        # One bad batch must not turn the epoch's means to NaN either.
        del self._buffer.entries[update.entries]
        self._count(update)

    def catch_up(self) -> None:
        """Learn what the device has dropped. A collective, to be called before the ledger is read."""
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
        self._run.tell("dropped", step=update.step, cause=cause)
        if self.in_a_row >= self._run.settings.max_non_finite_steps:
            raise TrainingError(
                f"The gradient was non-finite in {self.in_a_row} update(s) in a row, the last at {place}: "
                f"{cause}. None of them reached the weights. Check the data and the learning rate, or raise "
                "max_non_finite_steps."
            )
        warn(f"Dropped the update at {place}, whose gradient is non-finite: {cause}.")

    def _cause(self, update: _Update) -> str:
        rank = self._run.comm.topology.rank
        own = [(index, rank, float(loss.cpu())) for index, loss in update.losses]
        losses = sorted(itertools.chain(*self._run.comm.all_gather_object(own)))
        culprits = [
            f"micro-batch {index} on rank {rank} has a loss of {loss}"
            for index, rank, loss in losses
            if not math.isfinite(loss)
        ]
        if culprits:
            return listed(culprits, 3)
        return f"it arose in the backward pass of micro-batch {listed(sorted({loss[0] for loss in losses}))}"
