"""When to save checkpoints, and which to keep."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from abreast.errors import ConfigurationError, never_logged, require_choice, require_count
from abreast.loggers.base import Span
from abreast.session.checkpointing.ranking import Ranking, Saved
from abreast.session.keeper import Boundary
from abreast.trainer.callback import Callback
from abreast.trainer.module import Module

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer

_DEFAULT_SECONDS = 1800.0
# So that there is one to fall back to.
_DEFAULT_KEPT = 2


class ModelCheckpoint(Callback):
    """With no interval it saves after each epoch and each half hour. It also saves where a fit ends or is preempted."""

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
        """
        Args:
            every_n_train_steps: Save after every this many updates.
            every_n_epochs: Save after every this many epochs.
            train_time_interval: Save when this many seconds have passed since the last time.
            monitor: A logged name. Save whenever it is among the best so far.
            mode: Whether lower or higher is better.
            save_top_k: Keep this many of the best and the newest, or with no monitor this many of the newest.
                -1 keeps all. By default 1 with a monitor, and 2 without.
        """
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
        self.every_n_train_steps = every_n_train_steps
        self.every_n_epochs = every_n_epochs
        self.train_time_interval = seconds
        self.monitor = monitor
        self.mode = mode
        self.save_top_k = save_top_k or (_DEFAULT_KEPT if monitor is None else 1)
        self.forget_all()
        self._value: tuple[int, float] | None = None
        self._saved_at = time.monotonic()
        self._fitting = self._validated = self._is_validations = False

    @property
    def identity(self) -> str:
        """Marks its checkpoints, so that in a resumed run it knows them, and removes no other's."""
        if self.monitor is not None:
            return f"{self.mode} {self.monitor}"
        return f"every {self.every_n_train_steps} steps, {self.every_n_epochs} epochs, {self.train_time_interval} s"

    @property
    def saved(self) -> list[Saved]:
        """Its checkpoints in the current or the latest fit, oldest first."""
        return self._newest.first(-1)[::-1]

    @property
    def last_model_path(self) -> str:
        return next((saved.path for saved in self._newest.first(1)), "")

    @property
    def best_model_path(self) -> str:
        """The newest where there is no monitor, and "" while there is none."""
        return self.last_model_path if self.monitor is None else next((s.path for s in self._best.first(1)), "")

    @property
    def best_model_score(self) -> float | None:
        return next((saved.scores.get(self.identity) for saved in self._best.first(1)), None)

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
        all_stages_seen = span == "epoch" and (self._validated or not trainer._feeds.get("validation"))
        if all_stages_seen and self.monitor not in trainer.metric_names:
            raise never_logged("ModelCheckpoint", self.monitor, trainer.callback_metrics)

    def score_at(self, step: int) -> float | None:
        fresh = self._value is not None and self._value[0] == step and math.isfinite(self._value[1])
        return self._value[1] if fresh and self._value is not None else None

    def is_due_at_step(self, step: int) -> bool:
        return self.every_n_train_steps is not None and step % self.every_n_train_steps == 0

    def is_due(self, boundary: Boundary, step: int, epochs: int) -> bool:
        if boundary == "end" or (boundary == "step" and self.is_due_at_step(step)):
            return True
        if boundary == "epoch" and self.every_n_epochs is not None and epochs % self.every_n_epochs == 0:
            return True
        if (score := self.score_at(step)) is None:
            return False
        return self._best.would_be_among_first(self._cost(score), step, self.save_top_k)

    def time_is_up(self) -> bool:
        return self.train_time_interval is not None and time.monotonic() - self._saved_at >= self.train_time_interval

    def claim(self, step: int) -> dict[str, Any]:
        """What the manifest says of why this checkpoint is kept."""
        self._saved_at = time.monotonic()
        return {"by": self.identity, "monitor": self.monitor, "mode": self.mode, "score": self.score_at(step)}

    def saved_one(self) -> None:
        """On rank 0, in the background, once a finite checkpoint counts and those that it displaces are gone."""

    def found_one(self, step: int, state: Mapping[str, Any]) -> None:
        """On resume, for each earlier checkpoint of the run, with this callback's `state_dict` as it is in there."""

    def forget_all(self) -> None:
        # Its own finite checkpoints in the current or the latest fit, and those of them that have a score.
        self._newest, self._best = Ranking(), Ranking()

    def remember(self, saved: Saved) -> None:
        if saved.finite and self.identity in saved.scores:
            self._newest.add(saved, -saved.step)
            if (score := saved.scores[self.identity]) is not None:
                self._best.add(saved, self._cost(score))

    def forget(self, saved: Saved) -> None:
        self._newest.discard(saved.step)
        self._best.discard(saved.step)

    def keeps(self, saved: Saved) -> bool:
        if self.monitor is None or self.save_top_k == -1:
            return self._newest.is_among_first(saved.step, self.save_top_k)
        return self._best.is_among_first(saved.step, self.save_top_k) or self._newest.is_among_first(saved.step, 1)

    def _cost(self, score: float) -> float:
        return score if self.mode == "min" else -score
