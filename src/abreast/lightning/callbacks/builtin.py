"""The core's callbacks under Lightning's arguments and names."""

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal

from abreast import callbacks as core
from abreast.errors import ConfigurationError, inform, require_choice, warn
from abreast.lightning.aliases import refuse_options
from abreast.lightning.attributes import as_lightning
from abreast.lightning.callbacks.base import Callback
from abreast.loggers.base import Span
from abreast.trainer import Trainer


class EarlyStopping(Callback, core.EarlyStopping):
    """Stops a fit when a logged metric no longer improves.

    Args:
        monitor: The logged name.
        min_delta: The smallest change that counts as an improvement.
        patience: How many checks in a row may bring no improvement.
        verbose: Report each improvement.
        mode: Whether lower or higher is better.
        strict: False only warns if the name is never logged.
        check_finite: Stop if the value is NaN or infinite.
        stopping_threshold: Stop once the value is better than this.
        divergence_threshold: Stop once the value is worse than this.
        check_on_train_epoch_end: True checks after each epoch, and False after each validation.
        log_rank_zero_only: Has no effect: only rank 0 reports.

    Examples:
        >>> stopping = L.callbacks.EarlyStopping("val_loss", stopping_threshold=100.0)
        >>> trainer = L.Trainer(max_epochs=50, callbacks=[stopping], enable_progress_bar=False)
        >>> trainer.fit(LitRegression(), loader, loader)
        >>> trainer.global_step
        8
    """

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: Literal["min", "max"] = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        super().__init__(monitor, patience=patience, mode=mode, min_delta=abs(min_delta))
        self.verbose, self.strict, self.check_finite = verbose, strict, check_finite
        self.stopping_threshold, self.divergence_threshold = stopping_threshold, divergence_threshold
        self.stopped_epoch, self._at_epoch_end = 0, check_on_train_epoch_end
        self.lightning_state_key = f"{type(self).__qualname__}{ {'monitor': monitor, 'mode': mode} }"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({"span": None} | state_dict | {"best_score": float(state_dict["best_score"])})

    def on_report(self, trainer: Trainer, module: Any, span: Span, metrics: Mapping[str, float]) -> None:
        if self._at_epoch_end and span == "epoch":
            super().on_report(trainer, module, span, trainer.run_state.metrics)
        elif self._at_epoch_end is None or (not self._at_epoch_end and span == "validation"):
            super().on_report(
                trainer, module, span, metrics if self._at_epoch_end is None else trainer.run_state.metrics
            )

    def _check(self, trainer: Trainer, value: float) -> None:
        sign = 1 if self.mode == "min" else -1
        causes = {
            "is not finite": self.check_finite and not math.isfinite(value),
            "is good enough": self.stopping_threshold is not None and sign * value < sign * self.stopping_threshold,
            "has diverged": self.divergence_threshold is not None and sign * value > sign * self.divergence_threshold,
        }
        if (cause := next((words for words, holds in causes.items() if holds), None)) is not None:
            inform(f"Stopping early at step {trainer.global_step}: {self.monitor} {cause}, at {value:.4g}.")
            trainer.should_stop, self.stopped_step = True, trainer.global_step
        else:
            super()._check(trainer, value)
        if self.verbose and not self.wait_count:
            inform(f"{self.monitor} has improved to {value:.4g}.")
        if self.stopped_step == trainer.global_step:
            self.stopped_epoch = trainer.current_epoch

    def _require_logged(self, trainer: Trainer) -> None:
        try:
            super()._require_logged(trainer)
        except ConfigurationError as error:
            if self.strict:
                raise
            warn(str(error))


class LearningRateMonitor(Callback):
    """Logs learning rates under Lightning's names, such as "lr-Adam/pg1".

    Args:
        logging_interval: "epoch" logs at the start of each epoch. Otherwise, with each report of training metrics.
        log_momentum: Log the momentum too.
        log_weight_decay: Log the weight decay too.

    Examples:
        >>> monitor = L.callbacks.LearningRateMonitor("epoch")
        >>> L.Trainer(max_epochs=2, callbacks=[monitor], enable_progress_bar=False).fit(LitRegression(), loader)
        >>> monitor.lrs
        {'lr-SGD': [0.1, 0.1]}
    """

    def __init__(
        self, logging_interval: str | None = None, log_momentum: bool = False, log_weight_decay: bool = False
    ) -> None:
        require_choice("logging_interval", logging_interval or "step", ("step", "epoch"))
        self.logging_interval = logging_interval
        self.log_momentum, self.log_weight_decay = log_momentum, log_weight_decay
        # Each rate that has been logged.
        self.lrs: dict[str, list[float]] = {}

    def on_step_report(self, trainer: Trainer, module: Any, metrics: dict[str, float]) -> None:
        if self.logging_interval != "epoch":
            metrics |= self._figures(trainer)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if self.logging_interval == "epoch":
            module.log_dict(self._figures(trainer))

    def _figures(self, trainer: Trainer) -> dict[str, float]:
        figures, kinds = {}, [type(optimizer).__name__ for optimizer in trainer.optimizers]
        for number, (kind, optimizer) in enumerate(zip(kinds, trainer.optimizers, strict=True)):
            repeat = f"-{count}" if (count := kinds[:number].count(kind)) else ""
            stem = as_lightning(trainer).lightning_state.rate_names.get(optimizer, f"lr-{kind}{repeat}")
            for place, group in enumerate(optimizer.param_groups, start=1):
                part = group.get("name", f"pg{place}" if len(optimizer.param_groups) > 1 else None)
                name = f"{stem}/{part}" if part else stem
                figures[name] = float(group["lr"])
                self.lrs.setdefault(name, []).append(figures[name])
                if self.log_momentum:
                    figures[f"{name}-momentum"] = group["betas"][0] if "betas" in group else group.get("momentum", 0)
                if self.log_weight_decay:
                    figures[f"{name}-weight_decay"] = group.get("weight_decay", 0)
        return figures


class ModelSummary(Callback, core.ModelSummary):
    """Shows a table of the layers and their parameter counts when a fit starts.

    Args:
        max_depth: How many levels of layers to list. -1 lists all.

    Examples:
        >>> summary = L.callbacks.ModelSummary(max_depth=-1)
        >>> L.Trainer(max_steps=1, callbacks=[summary], enable_progress_bar=False).fit(LitRegression(), loader)
    """


class TQDMProgressBar(Callback):
    """Selects the Trainer's own progress display, which refreshes at its own rate.

    Args:
        refresh_rate: 0 turns the display off. Any other value leaves it on.
        **others: Lightning's other options, which are refused.

    Examples:
        >>> L.Trainer(callbacks=[L.callbacks.TQDMProgressBar(refresh_rate=0)]).enable_progress_bar
        False
    """

    def __init__(self, refresh_rate: int = 1, **others: Any) -> None:
        refuse_options(type(self).__name__, others, "The display has no options.")
        self.refresh_rate = refresh_rate


class Timer(Callback, core.TimeLimit):
    """Stops a fit at the first step past a time limit.

    Args:
        duration: "DD:HH:MM:SS", a timedelta, or a dict of its arguments. None only measures the time.
        **others: Lightning's other options, which are refused unless they have their defaults.

    Examples:
        >>> timer = L.callbacks.Timer("00:01:00:00")
        >>> L.Trainer(max_steps=2, callbacks=[timer], enable_progress_bar=False).fit(LitRegression(), loader)
        >>> 0 < timer.time_remaining() < 3600
        True
    """

    def __init__(self, duration: str | timedelta | dict[str, int] | None = None, **others: Any) -> None:
        refuse_options("Timer", {k: v for k, v in others.items() if v not in ("step", True)}, "It checks at each step.")
        if isinstance(duration, str):
            parts = duration.strip().split(":")
            if len(parts) != 4 or not all(part.isdecimal() for part in parts):
                raise ConfigurationError(f"A duration is written as DD:HH:MM:SS, not as {duration!r}.")
            duration = dict(zip(("days", "hours", "minutes", "seconds"), map(int, parts), strict=True))
        super().__init__(
            math.inf if duration is None else timedelta(**duration) if isinstance(duration, dict) else duration
        )

    def time_elapsed(self) -> float:
        return self.elapsed

    def time_remaining(self) -> float | None:
        return None if math.isinf(self.seconds) else self.seconds - self.elapsed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({"elapsed": state_dict.get("time_elapsed", {}).get("train", 0.0)} | state_dict)


class EMAWeightAveraging(Callback, core.WeightAveraging):
    """Keeps an exponential moving average of the weights. A fit validates with it, and ends with it.

    Args:
        decay: The decay of the average.
        update_every_n_steps: Update the average after every this many updates.
        update_starting_at_step: Start the average at this step.
        **others: Lightning's other options, which are refused.

    Examples:
        >>> averaging = L.callbacks.EMAWeightAveraging(decay=0.9, update_every_n_steps=2)
        >>> L.Trainer(max_steps=8, callbacks=[averaging], enable_progress_bar=False).fit(LitRegression(), loader)
        >>> averaging.count
        4
    """

    def __init__(
        self,
        *,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        **others: Any,
    ) -> None:
        refuse_options(type(self).__name__, others, "Each rank averages its own parameters where they are, by step.")
        super().__init__(decay, every_n_steps=update_every_n_steps, start_step=update_starting_at_step or 0)
