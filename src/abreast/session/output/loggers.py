"""Passing a run's reports on to its loggers, and keeping the list of its events."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

from abreast.errors import warn
from abreast.loggers.background import PATIENCE_SECONDS, Background, warn_of_failure
from abreast.loggers.base import Logger, Span
from abreast.loggers.files import append_line
from abreast.session.output.observer import Observer
from abreast.session.state import RunState
from abreast.utils.heartbeat import heartbeat
from abreast.utils.interrupt import Interrupter

EVENTS = "events.jsonl"
# Longer than W&B waits for its own server.
_START_SECONDS = 120.0
# At the end, for each record of a logger that is known to be slow.
_CATCH_UP_SECONDS = 30.0


class LoggerObserver(Observer):
    """A logger that fails does not end the run, and one that stalls does not hold it up.

    Loggers are called on the training thread, since some keep state there: an SQLite connection, MLflow's active run.
    A record that takes too long is interrupted, and that logger's calls are made in the background from then on.
    """

    def __init__(self, loggers: Sequence[Logger], state: RunState) -> None:
        self._loggers = list(loggers)
        self._state = state
        self._behind: dict[int, Background] = {}

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._events, self._is_fit = folder / EVENTS, settings["call"] == "fit"
        self.on_event("start", {name: settings.get(name) for name in ("strategy", "world_size", "resumed_at_step")})
        for logger in self.emit("start", folder, settings):
            # It has nothing to write to.
            self._loggers.remove(logger)

    def reported(self, span: Span, metrics: Mapping[str, float]) -> None:
        if metrics:
            self.emit("log_report", metrics, step=self._state.global_step, epoch=self._state.epoch, span=span)

    def on_event(self, event: str, details: Mapping[str, Any]) -> None:
        if self._is_fit:
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            # A disk that is full or gone will have its say at the next checkpoint.
            with contextlib.suppress(OSError):
                append_line(self._events, {"event": event, "step": self._state.global_step, "time": now, **details})

    def finish(self, error: BaseException | None) -> None:
        stopped = isinstance(error, SystemExit | KeyboardInterrupt)
        cause = None if error is None else "a signal" if stopped else f"{type(error).__name__}: {error}"[:500]
        self.on_event("end", {"cause": cause})
        for logger in self._loggers:
            logger.exit_status = "finished" if error is None else "stopped" if stopped else "failed"
        self.emit("finish")
        for background in self._behind.values():
            with heartbeat.busy("waiting for a logger"):
                background.finish(_CATCH_UP_SECONDS)

    def emit(self, method: str, *args: Any, **kwargs: Any) -> list[Logger]:
        """Returns those that have failed."""
        failed, shown = [], "log_metrics" if method == "log_report" else method
        seconds = _START_SECONDS if method == "start" else PATIENCE_SECONDS
        for logger in self._loggers:
            call, name = partial(getattr(logger, method), *args, **kwargs), type(logger).__name__
            try:
                if id(logger) in self._behind:
                    self._behind[id(logger)].submit(shown, call)
                elif method == "finish":
                    # Training is over, and it may have much to upload.
                    with heartbeat.busy(f"in {name}.finish"):
                        call()
                elif not _returns_within(seconds, call):
                    warn(f"{name}.{shown} has taken {seconds:g} s, so it is now called in the background.")
                    self._behind[id(logger)] = Background(name)
                    self._behind[id(logger)].submit(shown, call)
            except Exception as error:
                warn_of_failure(name, shown, error)
                failed.append(logger)
        return failed


def _returns_within(seconds: float, call: Callable[[], None]) -> bool:
    """Interrupts it otherwise."""
    interrupter, left, has_returned = Interrupter(), threading.Event(), False
    timer = threading.Timer(seconds, interrupter.interrupt, [left])
    with contextlib.closing(interrupter), heartbeat.busy("logging"), contextlib.suppress(interrupter.exception):
        try:
            timer.start()
            call()
            has_returned = True
        finally:
            left.set()
            timer.cancel()
            timer.join()
    return has_returned
