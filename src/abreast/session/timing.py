"""Where each rank's time goes in training: loading data, computing, and waiting for the others."""

import time
from collections.abc import Iterator
from typing import TypeVar

from abreast.distributed.communicator import Communicator
from abreast.session.output.observer import Observers
from abreast.utils.heartbeat import heartbeat

T = TypeVar("T")
_REPORTS_BETWEEN_SHARES = 64


class Timing:
    def __init__(self, comm: Communicator, observers: Observers) -> None:
        self._comm, self._observers = comm, observers
        self._seconds = {"data": 0.0, "compute": 0.0, "waiting": 0.0}
        self._reports = self._steps = 0
        self._since = self._waited = 0.0

    def loading(self, updates: Iterator[T]) -> Iterator[T]:
        self._lap(None)
        for update in updates:
            self._lap("data")
            yield update
            # Validation and saving are no part of a step.
            self._lap(None)

    def end_step(self) -> None:
        self._steps += 1
        self._lap("compute")

    def share_now_and_then(self) -> None:
        """Rarely, since rank 0 hears from every rank, but often enough for a run that is killed."""
        self._reports += 1
        if self._reports % _REPORTS_BETWEEN_SHARES == 0 or self._reports in (1, 4, 16):
            self.share()

    def share(self) -> None:
        """A collective."""
        if self._steps:
            self._observers.emit("times", steps=self._steps, ranks=self._comm.gather_object(self._seconds))
            self._seconds, self._steps = dict.fromkeys(self._seconds, 0.0), 0

    def _lap(self, kind: str | None) -> None:
        now, waited = time.perf_counter(), heartbeat.waited - self._waited
        if kind is not None:
            self._seconds[kind] += now - self._since - waited
            self._seconds["waiting"] += waited
        self._since, self._waited = now, heartbeat.waited
