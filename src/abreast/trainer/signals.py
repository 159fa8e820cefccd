"""SIGTERM during a fit."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from abreast.core.progress import Progress

TERMINATED_EXIT_CODE = 128 + signal.SIGTERM


@contextmanager
def termination_noted(progress: Progress) -> Iterator[None]:
    """Turn SIGTERM into a vote, so that all ranks stop at the same step boundary."""
    before = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or before is None:
        yield
        return

    def note(signum: int, frame: object) -> None:
        progress.terminated = True

    signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
