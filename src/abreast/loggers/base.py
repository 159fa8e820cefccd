"""The base class of loggers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.core.watcher import Span


class Logger(ABC):
    """Runs on rank 0 only, and is given global values."""

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """A `fit`, `validate` or `test` begins. `folder` is the run's own."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        """`span` says what the values cover: the latest "steps", an "epoch", a "validation" or a "test"."""

    def finish(self) -> None:  # noqa: B027 (optional)
        """The call ends, perhaps in an error."""
