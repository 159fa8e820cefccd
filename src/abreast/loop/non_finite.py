"""Telling the user about dropped updates, and ending a run that only drops them."""

import itertools
import math

from abreast.core.errors import TrainingError, listed, warn
from abreast.core.progress import Outcome, Status
from abreast.loop.run import Run


class NonFiniteGuard:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.in_a_row = 0
        self.dropped = 0

    def record(self, outcome: Outcome) -> None:
        """Call before `global_step` advances."""
        if outcome.status is Status.STEPPED:
            self.in_a_row = 0
        if outcome.status is not Status.NON_FINITE:
            return
        self.in_a_row += 1
        self.dropped += 1
        progress = self._run.progress
        place = f"step {progress.global_step} (epoch {progress.epoch})"
        cause = self._cause(outcome)
        self._run.tell("dropped", cause=cause)
        if self.in_a_row >= self._run.settings.max_non_finite_steps:
            raise TrainingError(
                f"The gradient was non-finite in {self.in_a_row} update(s) in a row, the last at {place}: "
                f"{cause}. None of them reached the weights. Check the data and the learning rate, or raise "
                "max_non_finite_steps."
            )
        warn(f"Dropped the update at {place}, whose gradient is non-finite: {cause}.")

    def _cause(self, outcome: Outcome) -> str:
        rank = self._run.comm.topology.rank
        own = [(micro.index, rank, float(loss)) for micro, loss in outcome.local_losses]
        losses = sorted(itertools.chain(*self._run.comm.all_gather_object(own)))
        culprits = [
            f"micro-batch {index} on rank {rank} has a loss of {loss}"
            for index, rank, loss in losses
            if not math.isfinite(loss)
        ]
        if culprits:
            return listed(culprits, 3)
        return f"it arose in the backward pass of micro-batch {listed(sorted({loss[0] for loss in losses}))}"
