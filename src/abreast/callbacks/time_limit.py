"""Ending a fit after a time."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

from abreast.errors import ConfigurationError, inform
from abreast.trainer.callback import Callback
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer


class TimeLimit(Callback):
    """Stops a fit on all ranks at the first step past a time limit. The time before a resume counts too.

    Args:
        duration: The limit, in seconds or as a timedelta.

    Examples:
        >>> from datetime import timedelta
        >>> limit = abreast.callbacks.TimeLimit(timedelta(milliseconds=50))
        >>> trainer = abreast.Trainer(max_steps=1_000_000, callbacks=[limit], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        >>> trainer.global_step < 1_000_000
        True
    """

    runs_in_trials = False

    def __init__(self, duration: float | timedelta) -> None:
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if not (isinstance(seconds, int | float) and seconds > 0):
            raise ConfigurationError(f"duration must be a timedelta or seconds above 0, not {duration!r}.")
        self.seconds = seconds
        self._earlier, self._started = 0.0, time.monotonic()

    @property
    def elapsed(self) -> float:
        return self._earlier + time.monotonic() - self._started

    def setup(self, trainer: Trainer, module: Module, stage: str) -> None:
        if stage == "fit":
            self._earlier, self._started = 0.0, time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {"elapsed": self.elapsed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier, self._started = state_dict["elapsed"], time.monotonic()

    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        # Only rank 0's clock decides, because only its elapsed time is saved.
        if trainer.is_global_zero and self.elapsed >= self.seconds:
            trainer.run_state.should_stop = True
            inform(f"abreast: stopping at step {trainer.global_step}, since {self.seconds:g} s have passed.")

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        if trainer.global_step:
            self.on_update_end(trainer, module)
