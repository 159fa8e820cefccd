"""Progress counters, for the watchdog."""

from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeat:
    def __init__(self) -> None:
        # Raised by whatever has got somewhere: a batch loaded, a step run, a collective finished.
        self.beats = 0
        # The seconds spent in collectives.
        self.waited = 0.0
        self.long_tasks: list[str] = []
        # Set by the watchdog while a stuck call unwinds.
        self.hung = False

    @contextmanager
    def busy(self, long_task: str) -> Iterator[None]:
        """Work, in any thread, that may rightly keep the other ranks waiting for long."""
        self.long_tasks.append(long_task)
        try:
            yield
        finally:
            self.long_tasks.remove(long_task)
            self.beats += 1


heartbeat = Heartbeat()
