"""What Lightning's Trainer tells of itself, beyond what the core's does."""

import dataclasses
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from abreast.callbacks import EarlyStopping, ModelCheckpoint
from abreast.data.sharded_loader import length_of
from abreast.errors import ConfigurationError
from abreast.trainer.trainer import Trainer

_STAGES = {"validation": "validate"}


class _Absent(ConfigurationError, AttributeError):
    pass


def _setting(name: str, unset: float | None = None) -> Any:
    def read(trainer: Any) -> Any:
        return unset if (value := getattr(trainer._settings, name)) is None else value

    def write(trainer: Any, value: Any) -> None:
        if trainer._call is not None:
            raise ConfigurationError(f"{name} cannot change during a call. Set it before.")
        is_unset = (type(value), value) == (type(unset), unset)
        trainer._settings = dataclasses.replace(trainer._settings, **{name: None if is_unset else value})

    return property(read, write)


class Attributes(Trainer):
    datamodule: Any = None
    train_dataloader: Any = None
    min_epochs: int | None = None
    min_steps: int | None = None
    # What this rank has logged since the latest report, and the names that loggers do not get.
    _recent: dict[str, Any]
    _unwritten: set[str]
    _wants_to_stop = False
    _batch_index = 0
    ckpt_path: Any = None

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
    log_every_n_steps = _setting("log_every_n_steps")
    accumulate_grad_batches = _setting("accumulate_grad_batches", 1)
    num_sanity_val_steps = _setting("num_sanity_val_steps")
    check_val_every_n_epoch = _setting("check_val_every_n_epoch", 1)
    val_check_interval = _setting("val_check_interval", 1.0)
    limit_train_batches = _setting("limit_train_batches", 1.0)
    limit_val_batches = _setting("limit_val_batches", 1.0)
    limit_test_batches = _setting("limit_test_batches", 1.0)
    limit_predict_batches = _setting("limit_predict_batches", 1.0)
    # A signal leaves a call by an exception.
    interrupted = False
    num_devices = property(lambda self: self._job.ranks_here * self.strategy.devices_per_rank)
    node_rank = property(lambda self: self.global_rank // self._job.ranks_here)

    @property
    def num_training_batches(self) -> float:
        """Of all ranks, as `batch_idx` counts them."""
        return next(iter(self._counts("training")), math.inf)

    @property
    def is_last_batch(self) -> bool:
        if not self._feeds.get("training") or self._fit is None:
            return False
        (feed,), total = self._feeds["training"], self._fit.run.steps_per_epoch
        if total is None:
            raise ConfigurationError("is_last_batch needs a loader with a length. Use on_train_epoch_end.")
        # With several micro-batches on this rank in the last update, only the last of them.
        stride = 1 if feed.split else self.data_world_size
        has_more = self.training and self._batch_index + stride < self.num_training_batches
        return feed.updates_done == total and not has_more

    @property
    def val_dataloaders(self) -> Any:
        return self._val_loaders[0] if len(self._val_loaders) == 1 else self._val_loaders or None

    @val_dataloaders.setter
    def val_dataloaders(self, loaders: list[Any]) -> None:
        self._val_loaders = loaders

    @property
    def max_steps(self) -> int:
        return -1 if self._settings.max_steps is None else self._settings.max_steps

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        shown = () if self._fit is None else self._fit.run.book.bar_names
        return {name: value for name, value in self._metrics.items() if name in shown}

    @property
    def fit_loop(self) -> NoReturn:
        raise _Absent("Abreast has no fit_loop. Give limits to a new Trainer, and go on with ckpt_path='last'.")

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.local_rank == 0:
            print(*args, **kwargs)

    def _counts(self, name: str) -> list[float]:
        lengths = ((length_of(feed.loader), feed.limit) for feed in self._feeds.get(name, ()))
        return [min((each for each in pair if each is not None), default=math.inf) for pair in lengths]


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(float(value))
