"""The base class of loggers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from abreast.loggers.images import Pixels

# Which span a set of metrics covers: the steps since the last report, a training epoch, or an evaluation.
Span = Literal["steps", "epoch", "validation", "test"]
ExitStatus = Literal["finished", "failed", "stopped"]


class Logger(ABC):
    """The base class of loggers. Subclass it and implement `log_metrics`.

    A logger runs on rank 0 only, and its values are already reduced over all ranks.

    Examples:
        >>> class PrintLogger(abreast.loggers.Logger):
        ...     def log_metrics(self, metrics, *, step, epoch, span):
        ...         print(step, span, list(metrics))
        >>> trainer = abreast.Trainer(max_epochs=1, logger=PrintLogger(), enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader, loader)
        8 steps ['loss']
        8 validation ['val_loss']
        8 epoch ['loss']
    """

    # How the call has ended, by the time of `finish`. "stopped" is for a signal: a preemption, or Ctrl-C.
    exit_status: ExitStatus = "finished"

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """Called when a Trainer call or a Session begins.

        Args:
            folder: The run's folder.
            settings: The run's settings. A resumed run adds "resumed_at_step", and logs the later steps again.
        """

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        """Record one report.

        Args:
            metrics: The values by name.
            step: The number of updates so far.
            epoch: The index of the epoch.
            span: What the values cover: the latest "steps", an "epoch", a "validation" or a "test".
        """

    def log_settings(self, settings: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """Record further settings, after those that `start` was given."""

    def log_text(self, name: str, text: str, *, step: int) -> None:  # noqa: B027 (optional)
        """Record a text under `name`. By default it is ignored."""

    def log_image(self, name: str, image: Pixels, *, step: int) -> None:  # noqa: B027 (optional)
        """Record an image, a uint8 array of height × width × 3 or 4 channels. By default it is ignored."""

    def finish(self) -> None:  # noqa: B027 (optional)
        """Called when the Trainer call or the Session ends. `exit_status` says how it ended."""

    def log_report(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        """Pass a report on to `log_metrics`. Override it only if your `log_metrics` must have another signature."""
        self.log_metrics(metrics, step=step, epoch=epoch, span=span)
