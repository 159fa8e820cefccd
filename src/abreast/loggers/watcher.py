"""Passing a run's reports on to its loggers, and keeping the list of its events."""

import contextlib
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from abreast.core.errors import warn
from abreast.core.progress import Progress
from abreast.core.watcher import Span, Watcher
from abreast.loggers.base import Logger
from abreast.loggers.files import append_line

EVENTS = "events.jsonl"


class LoggerWatcher(Watcher):
    """A logger that fails does not end the run."""

    def __init__(self, loggers: Sequence[Logger], progress: Progress) -> None:
        self._loggers = list(loggers)
        self._progress = progress

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._events, self._is_fit = folder / EVENTS, settings["call"] == "fit"
        self.happened("start", {name: settings.get(name) for name in ("strategy", "world_size", "resumed_at_step")})
        for logger in self.tell("start", folder, settings):
            # It has nothing to write to.
            self._loggers.remove(logger)

    def reported(self, span: Span, metrics: Mapping[str, float]) -> None:
        if metrics:
            self.tell("_report", metrics, step=self._progress.global_step, epoch=self._progress.epoch, span=span)

    def happened(self, event: str, details: Mapping[str, Any]) -> None:
        if self._is_fit:
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            # A disk that is full or gone will have its say at the next checkpoint.
            with contextlib.suppress(OSError):
                append_line(self._events, {"event": event, "step": self._progress.global_step, "time": now, **details})

    def finish(self, error: BaseException | None) -> None:
        stopped = isinstance(error, SystemExit | KeyboardInterrupt)
        cause = None if error is None else "a signal" if stopped else f"{type(error).__name__}: {error}"[:500]
        self.happened("end", {"cause": cause})
        self.tell("finish")

    def tell(self, method: str, *args: Any, **kwargs: Any) -> list[Logger]:
        """Returns those that have failed."""
        failed = []
        for logger in self._loggers:
            try:
                getattr(logger, method)(*args, **kwargs)
            except Exception as error:
                name = "log_metrics" if method == "_report" else method
                warn(f"{type(logger).__name__}.{name} failed, and the run goes on without that record: {error!r}")
                failed.append(logger)
        return failed
