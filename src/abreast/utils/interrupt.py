"""Raising KeyboardInterrupt in a stuck thread, from another."""

import ctypes
import signal
import threading
import time

# Not SIGINT, which the script may ignore or handle itself. This one does nothing by default.
_SIGNAL = signal.SIGURG
# Longer than the 5 s for which torch's loader waits at a time, since only the main thread can be woken from a wait.
_RESPONSE_SECONDS = 7.0


class Interrupter:
    """Create and close it in the thread that is to be interrupted."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._pending = False
        interrupter = self

        class Stuck(KeyboardInterrupt):
            def __init__(self) -> None:
                interrupter._pending = False

        self.exception = Stuck
        in_main = threading.current_thread() is threading.main_thread()
        # A handler that was not set from Python cannot be put back.
        self._earlier = signal.getsignal(_SIGNAL) if in_main else None
        if self._earlier is not None:
            signal.signal(_SIGNAL, self._raise)

    def interrupt(self, stopped: threading.Event) -> bool:
        """False if the thread does not respond, as in a native call that never returns to Python."""
        self._pending = True
        if self._earlier is not None:
            signal.pthread_kill(self._thread, _SIGNAL)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(self.exception))
        deadline = time.monotonic() + _RESPONSE_SECONDS
        while self._pending and not stopped.wait(0.05):
            if time.monotonic() > deadline:
                return False
        return True

    def close(self) -> None:
        if self._earlier is not None:
            signal.signal(_SIGNAL, self._earlier)

    def _raise(self, signum: int, frame: object) -> None:
        if self._pending:
            raise self.exception
