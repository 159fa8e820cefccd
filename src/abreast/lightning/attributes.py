"""What Lightning's Trainer tells of itself, beyond what the core's does."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import abreast.trainer
from abreast.callbacks import EarlyStopping, ModelCheckpoint
from abreast.data.feed import length_of

_STAGES = {"validation": "validate"}


class Attributes(abreast.trainer.Trainer):
    datamodule: Any = None
    train_dataloader: Any = None
    min_epochs: int | None = None
    min_steps: int | None = None
    # What this rank has logged since the latest report, and the names that loggers do not get.
    _recent: dict[str, Any]
    _unwritten: set[str]
    _wants_to_stop = False

    @property
    def callback_metrics(self) -> dict[str, Any]:
        return {name: _as_tensor(value) for name, value in (self._metrics | self._recent).items()}

    @property
    def logged_metrics(self) -> dict[str, Any]:
        return {name: value for name, value in self.callback_metrics.items() if name not in self._unwritten}

    @property
    def should_stop(self) -> bool:
        return self._progress.should_stop or self._wants_to_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._wants_to_stop, self._progress.should_stop = bool(value), False
        self._stop_if_allowed(self.current_epoch)

    def _stop_if_allowed(self, epochs: int) -> None:
        if self._wants_to_stop and epochs >= (self.min_epochs or 0) and self.global_step >= (self.min_steps or 0):
            self._progress.should_stop = True

    @property
    def lightning_module(self) -> Any:
        return self.model

    @property
    def logger(self) -> Any:
        return self.loggers[0] if self.loggers else None

    @property
    def log_dir(self) -> Path | str | None:
        """The first logger's folder. Checkpoints are in `run_dir`."""
        return getattr(self.logger, "log_dir", None) or str(self.default_root_dir)

    @property
    def run_dir(self) -> Path | str | None:
        return super().log_dir

    @property
    def checkpoint_callbacks(self) -> list[ModelCheckpoint]:
        return [callback for callback in self.callbacks if isinstance(callback, ModelCheckpoint)]

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        return next((callback for callback in self.callbacks if isinstance(callback, EarlyStopping)), None)

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return [] if self._fit is None else list(self._fit.run.optimization.schedules)

    @property
    def state(self) -> SimpleNamespace:
        stage = (
            "sanity_check" if self.sanity_checking else _STAGES.get(self._progress.stage or "", self._progress.stage)
        )
        return SimpleNamespace(fn=None if self._call is None else self._call.name, stage=stage)

    training = property(lambda self: self.state.stage == "train")
    validating = property(lambda self: self.state.stage == "validate")
    testing = property(lambda self: self.state.stage == "test")
    predicting = property(lambda self: self.state.stage == "predict")
    num_val_batches = property(lambda self: self._counts("validation"))
    num_test_batches = property(lambda self: self._counts("test"))
    num_predict_batches = property(lambda self: self._counts("prediction"))
    precision = property(lambda self: self._settings.precision)
    log_every_n_steps = property(lambda self: self._settings.log_every_n_steps)
    accumulate_grad_batches = property(lambda self: self._settings.accumulate_grad_batches or 1)
    num_devices = property(lambda self: self._job.ranks_here * self.strategy.devices_per_rank)
    node_rank = property(lambda self: self.global_rank // self._job.ranks_here)

    @property
    def num_training_batches(self) -> float:
        """Of all ranks, as `batch_idx` counts them."""
        return next(iter(self._counts("training")), math.inf)

    @property
    def is_last_batch(self) -> bool:
        feeds, run = self._feeds.get("training"), self._fit and self._fit.run
        return bool(feeds and run and feeds[0].updates_done == run.steps_per_epoch)

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.local_rank == 0:
            print(*args, **kwargs)

    def _counts(self, name: str) -> list[float]:
        lengths = ((length_of(feed.loader), feed.limit) for feed in self._feeds.get(name, ()))
        return [min((each for each in pair if each is not None), default=math.inf) for pair in lengths]


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(float(value))
