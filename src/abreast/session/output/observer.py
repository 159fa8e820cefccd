"""How displays and files follow a run."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from abreast.loggers.base import Span
from abreast.session.state import Stage


class Observer:
    """Follows a run on one rank. It cannot change the run, so the ranks need not agree after it has been called."""

    def pass_started(self, stage: Stage, total: int | None) -> None:
        """`total` is in updates for training, and in rounds for the other stages."""

    def advanced(self, loss: Tensor | float | None) -> None: ...

    def pass_ended(self) -> None:
        """A pass of validation, test or prediction has ended."""

    def reported(self, span: Span, metrics: Mapping[str, float]) -> None: ...

    def on_event(self, event: str, details: Mapping[str, Any]) -> None:
        """Something other than a metric, such as a dropped update."""


class Observers(list[Observer]):
    def emit(self, event: str, **details: Any) -> None:
        for observer in self:
            observer.on_event(event, details)
