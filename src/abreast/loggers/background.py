"""Running a logger's calls on another thread, so that a slow service does not hold training up."""

import threading
from collections import deque
from collections.abc import Callable

from abreast.errors import warn

# Beyond this many waiting calls, new ones are dropped.
_MOST_WAITING = 10_000
# How long a logger may take over one call before the run stops waiting for it.
PATIENCE_SECONDS = 5.0


class Background:
    """Runs calls in order on a thread, which exists only while calls are queued."""

    def __init__(self, name: str) -> None:
        self._name = name
        # The call in progress stays at the front of the queue until it returns.
        self._calls: deque[tuple[str, Callable[[], None]]] = deque()
        self._changed = threading.Condition()

    def submit(self, method: str, call: Callable[[], None]) -> None:
        with self._changed:
            if len(self._calls) >= _MOST_WAITING and method != "finish":
                warn(f"{self._name} is {_MOST_WAITING:,} records behind, and later ones are dropped.")
                return
            self._calls.append((method, call))
            if len(self._calls) == 1:
                threading.Thread(target=self._work, name="abreast-logger", daemon=True).start()

    def wait(self, patience: float) -> int:
        """Wait until the queue is empty or no call returns for `patience` seconds. Return how many are left."""
        with self._changed:
            while self._calls and self._changed.wait(patience):
                pass
            return len(self._calls)

    def finish(self, patience: float) -> None:
        if left := self.wait(patience):
            warn(
                f"{self._name} does not answer. Its last {left} record(s) are lost unless it does before Python exits."
            )

    def _work(self) -> None:
        while True:
            method, call = self._calls[0]
            try:
                call()
            except Exception as error:
                warn_of_failure(self._name, method, error)
            with self._changed:
                self._calls.popleft()
                self._changed.notify_all()
                if not self._calls:
                    return


def warn_of_failure(name: str, method: str, error: Exception) -> None:
    warn(f"{name}.{method} failed, and the run goes on without that record: {error!r}")
