"""Signs of life, for the watchdog."""

from collections.abc import Iterator
from contextlib import contextmanager


class Pulse:
    def __init__(self) -> None:
        # Raised by whatever has got somewhere: a batch loaded, a step run, a collective finished.
        self.beats = 0
        # The seconds spent in collectives.
        self.waited = 0.0
        self.chores: list[str] = []
        # Set by the watchdog while a stuck call unwinds.
        self.hung = False

    @contextmanager
    def busy(self, chore: str) -> Iterator[None]:
        """Work, in any thread, that may rightly keep the other ranks waiting for long."""
        self.chores.append(chore)
        try:
            yield
        finally:
            self.chores.remove(chore)
            self.beats += 1


pulse = Pulse()
