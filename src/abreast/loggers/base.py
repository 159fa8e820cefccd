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
    """Runs on rank 0 only, and is given global values."""

    # How the call has ended, by the time of `finish`. "stopped" is for a signal: a preemption, or Ctrl-C.
    exit_status: ExitStatus = "finished"

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """A call begins in the run's `folder`. `settings` has "resumed_at_step" where later steps will come again."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        """`span` says what the values cover: the latest "steps", an "epoch", a "validation" or a "test"."""

    def log_settings(self, settings: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """More of them than `start` was given."""

    def log_text(self, name: str, text: str, *, step: int) -> None:  # noqa: B027 (optional)
        pass

    def log_image(self, name: str, image: Pixels, *, step: int) -> None:  # noqa: B027 (optional)
        pass

    def finish(self) -> None:  # noqa: B027 (optional)
        """The call ends, in the way that `exit_status` says."""

    def log_report(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        """What a run calls. Override it only if your `log_metrics` must have another signature."""
        self.log_metrics(metrics, step=step, epoch=epoch, span=span)
