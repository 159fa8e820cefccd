"""Timing a trainer against a reference loop, in turns that are too short for the machine's load to change."""

import statistics
import time


class Turns:
    """Stops the trainer every few steps, from inside its model, and runs as many steps of the reference.

    The first step of a turn is not timed on either side, since it finds the caches filled by the other.
    """

    def __init__(self, reference, warm_steps, steps):
        self._reference, self._warm_steps, self._steps = reference, warm_steps, steps
        self._count, self._start = 0, None
        self.own_seconds, self.reference_seconds = [], []

    def before_step(self):
        count, self._count = self._count - self._warm_steps, self._count + 1
        if count < 0:
            next(self._reference)
        elif count % (self._steps + 1) == 1:
            self._start = time.perf_counter()
        elif count % (self._steps + 1) == 0 and count:
            self.own_seconds.append((time.perf_counter() - self._start) / self._steps)
            next(self._reference)
            start = time.perf_counter()
            for _ in range(self._steps):
                next(self._reference)
            self.reference_seconds.append((time.perf_counter() - start) / self._steps)

    def ratio(self):
        return statistics.median(
            own / other for own, other in zip(self.own_seconds, self.reference_seconds, strict=True)
        )
