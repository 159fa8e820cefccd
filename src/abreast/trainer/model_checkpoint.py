"""When to save checkpoints, and which to keep."""

from __future__ import annotations

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

from abreast.errors import ConfigurationError, never_logged, require_choice, require_count
from abreast.loggers.base import Span
from abreast.session.checkpointing.policy import CheckpointPolicy
from abreast.trainer.callback import Callback
from abreast.trainer.module import Module

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer

_DEFAULT_SECONDS = 1800.0
# Two, so that an older checkpoint is left if the newest is damaged.
_DEFAULT_KEPT = 2


class ModelCheckpoint(Callback, CheckpointPolicy):
    """Says when to save checkpoints, and which to keep.

    With no interval, it saves after each epoch and each half hour. It also saves when a fit ends or is preempted.

    Args:
        every_n_train_steps: Save after every this many updates.
        every_n_epochs: Save after every this many epochs.
        train_time_interval: Save when this many seconds have passed since the last time.
        monitor: A logged name. Save whenever it is among the best so far.
        mode: Whether lower or higher is better.
        save_top_k: Keep this many of the best and the newest, or with no monitor this many of the newest.
            -1 keeps all. By default 1 with a monitor, and 2 without.

    Examples:
        >>> saving = abreast.callbacks.ModelCheckpoint(every_n_train_steps=2, save_top_k=2)
        >>> trainer = abreast.Trainer(max_steps=6, callbacks=[saving], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        >>> sorted(path.name for path in trainer.log_dir.glob("checkpoints/step-*"))
        ['step-00000004', 'step-00000006']
    """

    runs_in_trials = False

    def __init__(
        self,
        *,
        every_n_train_steps: int | None = None,
        every_n_epochs: int | None = None,
        train_time_interval: float | timedelta | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        save_top_k: int | None = None,
    ) -> None:
        require_count("every_n_train_steps", every_n_train_steps)
        require_count("every_n_epochs", every_n_epochs)
        require_choice("mode", mode, ("min", "max"))
        if save_top_k == 0:
            raise ConfigurationError("save_top_k=0 would keep nothing. Use Trainer(enable_checkpointing=False).")
        require_count("save_top_k, unless it is -1,", None if save_top_k == -1 else save_top_k)
        seconds = (
            train_time_interval.total_seconds() if isinstance(train_time_interval, timedelta) else train_time_interval
        )
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise ConfigurationError(f"train_time_interval must be a timedelta or seconds above 0, not {seconds!r}.")
        if monitor is None and mode == "max":
            raise ConfigurationError(
                "mode='max' says which value of a metric is best, but there is no monitor. Name one."
            )
        if (every_n_train_steps, every_n_epochs, seconds) == (None, None, None):
            every_n_epochs, seconds = 1, _DEFAULT_SECONDS
        kept = save_top_k or (_DEFAULT_KEPT if monitor is None else 1)
        CheckpointPolicy.__init__(self, kept, every_n_train_steps, every_n_epochs, seconds, monitor, mode)
        self._fitting = self._validated = self._is_validations = False

    def setup(self, trainer: Trainer, module: Module, stage: str) -> None:
        self._fitting = stage == "fit"
        if self._fitting:
            self._value, self._saved_at = None, time.monotonic()
            self._validated = self._is_validations = False

    def on_report(self, trainer: Trainer, module: Module, span: Span, metrics: Mapping[str, float]) -> None:
        if self.monitor is None or not self._fitting:
            return
        # A training mean must not be compared with validation figures that have the same name.
        self._is_validations = self._is_validations or (span == "validation" and self.monitor in metrics)
        counts = (
            span == "validation"
            if self._is_validations
            else span == "epoch" or self.is_due_at_step(trainer.global_step)
        )
        if counts and self.monitor in metrics:
            self._value = trainer.global_step, metrics[self.monitor]
        self._validated = self._validated or span == "validation"
        all_stages_seen = span == "epoch" and (
            self._validated or not trainer.require_session().loaders.get("validation")
        )
        if all_stages_seen and self.monitor not in trainer.metric_names:
            raise never_logged("ModelCheckpoint", self.monitor, trainer.callback_metrics)
