"""How displays and files follow a run."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from abreast.loggers.base import Span
from abreast.session.state import Stage


class Observer:
    """Is told what happens and has no say in it, so the ranks need not agree after it has run."""

    def pass_started(self, stage: Stage, total: int | None) -> None:
        """`total` is in updates for training, and in rounds for the other stages."""

    def advanced(self, loss: Tensor | float | None) -> None: ...

    def pass_ended(self) -> None:
        """A pass of validation, test or prediction has ended."""

    def reported(self, span: Span, metrics: Mapping[str, float]) -> None: ...

    def on_event(self, event: str, details: Mapping[str, Any]) -> None:
        """Something other than a metric, such as a dropped update."""
