"""Passing a run's reports on to its loggers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.core.errors import warn
from abreast.core.progress import Progress
from abreast.core.watcher import Span, Watcher
from abreast.loggers.base import Logger


class LoggerWatcher(Watcher):
    """A logger that fails does not end the run."""

    def __init__(self, loggers: Sequence[Logger], progress: Progress) -> None:
        self._loggers = loggers
        self._progress = progress

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._tell("start", folder, settings)

    def reported(self, span: Span, metrics: Mapping[str, float]) -> None:
        if metrics:
            self._tell("log_metrics", metrics, step=self._progress.global_step, epoch=self._progress.epoch, span=span)

    def finish(self) -> None:
        self._tell("finish")

    def _tell(self, method: str, *args: Any, **kwargs: Any) -> None:
        for logger in self._loggers:
            try:
                getattr(logger, method)(*args, **kwargs)
            except Exception as error:
                warn(f"{type(logger).__name__}.{method} failed, and the run goes on without that record: {error!r}")
