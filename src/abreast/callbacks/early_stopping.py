"""Ending a fit when a metric stops improving."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from abreast.errors import ConfigurationError, inform, never_logged, require_choice, require_count
from abreast.loggers.base import Span
from abreast.trainer.callback import Callback
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer


class EarlyStopping(Callback):
    """Stops a fit when a logged metric no longer improves.

    A validation metric is checked after each validation, and a training metric after each epoch.

    Args:
        monitor: A name given to `self.log`.
        patience: How many checks in a row may bring no improvement. NaN is never an improvement.
        mode: Whether lower or higher is better.
        min_delta: How much better than the best so far an improvement must be.

    Examples:
        >>> stopping = abreast.callbacks.EarlyStopping("val_loss", patience=2, min_delta=100.0)
        >>> trainer = abreast.Trainer(max_epochs=50, callbacks=[stopping], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader, loader)
        >>> stopping.stopped_step  # The first epoch sets the best score, and the next two do not beat it by 100.
        24
    """

    # The kind of report that the monitored name was first seen in.
    _span: Span | None

    runs_in_trials = False

    def __init__(
        self, monitor: str, *, patience: int = 3, mode: Literal["min", "max"] = "min", min_delta: float = 0.0
    ) -> None:
        require_choice("mode", mode, ("min", "max"))
        require_count("patience", patience, 0)
        if not min_delta >= 0:
            raise ConfigurationError(f"min_delta must be 0 or more, not {min_delta!r}. `mode` sets the direction.")
        self.monitor = monitor
        self.patience = patience
        self.mode = mode
        self.min_delta = min_delta
        self._reset(fitting=False)

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}({self.monitor}, {self.mode})"

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "wait_count": self.wait_count, "span": self._span}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score, self.wait_count, self._span = (state_dict[key] for key in ("best_score", "wait_count", "span"))

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        # If the run had stopped early, it stops again on resume, unless `patience` has been raised.
        if self.wait_count:
            self._stop_if_out_of_patience(trainer)

    def setup(self, trainer: Trainer, module: Module, stage: str) -> None:
        if stage == "fit":
            self._reset(fitting=True)
        self._fitting = stage == "fit"

    def on_report(self, trainer: Trainer, module: Module, span: Span, metrics: Mapping[str, float]) -> None:
        if not self._fitting or span == "steps":
            return
        self._reports[span] += 1
        # A name that both stages log is checked in one of them only, or patience would run out twice as fast.
        if self.monitor in metrics and self._span in (None, span):
            self._span = span
            self._check(trainer, metrics[self.monitor])
        validations, epochs = self._reports["validation"], self._reports["epoch"]
        if (validations > 1 and self.monitor not in trainer.metric_names) or (
            epochs and (validations or not trainer.require_session().loaders.get("validation"))
        ):
            self._require_logged(trainer)

    def on_train_end(self, trainer: Trainer, module: Module) -> None:
        if self._reports:
            self._require_logged(trainer)

    def _reset(self, *, fitting: bool) -> None:
        self.best_score = math.inf if self.mode == "min" else -math.inf
        self.wait_count = 0
        self.stopped_step: int | None = None
        self._fitting = fitting
        self._span = None
        self._reports: Counter[Span] = Counter()

    def _check(self, trainer: Trainer, value: float) -> None:
        gain = self.best_score - value if self.mode == "min" else value - self.best_score
        if gain > self.min_delta:
            self.best_score, self.wait_count = value, 0
            return
        self.wait_count += 1
        self._stop_if_out_of_patience(trainer)

    def _stop_if_out_of_patience(self, trainer: Trainer) -> None:
        if self.wait_count >= self.patience and self.stopped_step is None:
            self.stopped_step = trainer.global_step
            trainer.should_stop = True
            inform(
                f"Stopping early at step {trainer.global_step}: {self.monitor} has not improved on "
                f"{self.best_score:.4g} in {self.wait_count} check(s)."
            )

    def _require_logged(self, trainer: Trainer) -> None:
        if self.monitor not in trainer.callback_metrics:
            raise never_logged("EarlyStopping", self.monitor, trainer.callback_metrics)
