"""What Lightning's Trainer tells of itself, beyond what the core's does."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from abreast.callbacks import EarlyStopping, ModelCheckpoint
from abreast.data.inspection import length_of
from abreast.errors import ConfigurationError
from abreast.lightning.state import LightningState
from abreast.trainer.trainer import Trainer

_STAGES = {"validation": "validate"}


class _Absent(ConfigurationError, AttributeError):
    pass


def _setting(name: str, unset: float | None = None) -> Any:
    def read(trainer: Trainer) -> Any:
        return unset if (value := getattr(trainer.run_config.settings, name)) is None else value

    def write(trainer: Trainer, value: Any) -> None:
        if trainer.current_session is not None:
            raise ConfigurationError(f"{name} cannot change during a call. Set it before.")
        is_unset = (type(value), value) == (type(unset), unset)
        change: dict[str, Any] = {name: None if is_unset else value}
        trainer.run_config.settings = dataclasses.replace(trainer.run_config.settings, **change)

    return property(read, write)


class Attributes(Trainer):
    datamodule: Any = None
    train_dataloader: Any = None
    test_dataloaders: Any = None
    predict_dataloaders: Any = None
    min_epochs: int | None = None
    min_steps: int | None = None
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    lightning_state: LightningState
    ckpt_path: Any = None

    @property
    def callback_metrics(self) -> dict[str, Any]:
        return {
            name: _as_tensor(value) for name, value in (self.run_state.metrics | self.lightning_state.recent).items()
        }

    @property
    def logged_metrics(self) -> dict[str, Any]:
        return {
            name: value for name, value in self.callback_metrics.items() if name not in self.lightning_state.unwritten
        }

    @property
    def should_stop(self) -> bool:
        return self.run_state.should_stop or self.lightning_state.wants_to_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.lightning_state.wants_to_stop, self.run_state.should_stop = bool(value), False
        self.stop_if_allowed(self.current_epoch)

    def stop_if_allowed(self, epochs: int) -> None:
        """Grant a request to stop, if `epochs` and the steps so far have reached the minimums."""
        if (
            self.lightning_state.wants_to_stop
            and epochs >= (self.min_epochs or 0)
            and self.global_step >= (self.min_steps or 0)
        ):
            self.run_state.should_stop = True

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
        return [] if self.past_calls.fit is None else list(self.past_calls.fit.optimization.schedules)

    @property
    def state(self) -> SimpleNamespace:
        stage = (
            "sanity_check" if self.sanity_checking else _STAGES.get(self.run_state.stage or "", self.run_state.stage)
        )
        return SimpleNamespace(fn=None if self.current_session is None else self.current_session.call, stage=stage)

    training = property(lambda self: self.state.stage == "train")
    validating = property(lambda self: self.state.stage == "validate")
    testing = property(lambda self: self.state.stage == "test")
    predicting = property(lambda self: self.state.stage == "predict")
    num_val_batches = property(lambda self: self._counts("validation"))
    num_test_batches = property(lambda self: self._counts("test"))
    num_predict_batches = property(lambda self: self._counts("prediction"))
    precision = property(lambda self: self.run_config.settings.precision)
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
    num_devices = property(lambda self: self.run_config.job.ranks_here * self.strategy.devices_per_rank)
    node_rank = property(lambda self: self.global_rank // self.run_config.job.ranks_here)

    @property
    def num_training_batches(self) -> float:
        """The number of batches in an epoch over all ranks, as `batch_idx` counts them."""
        return next(iter(self._counts("training")), math.inf)

    @property
    def is_last_batch(self) -> bool:
        session = self.current_session
        if session is None or session is not self.past_calls.fit:
            return False
        loader, total = session.data.loader, session.data.steps_per_epoch
        if total is None:
            raise ConfigurationError("is_last_batch needs a loader with a length. Use on_train_epoch_end.")
        # With several micro-batches on this rank in the last update, only the last of them.
        stride = 1 if loader.split else self.data_world_size
        has_more = self.training and self.lightning_state.batch_index + stride < self.num_training_batches
        return loader.updates_done == total and not has_more

    @property
    def val_dataloaders(self) -> Any:
        return self._val_loaders[0] if len(self._val_loaders) == 1 else self._val_loaders or None

    @val_dataloaders.setter
    def val_dataloaders(self, loaders: list[Any]) -> None:
        self._val_loaders = loaders

    @property
    def max_steps(self) -> int:
        return -1 if self.run_config.settings.max_steps is None else self.run_config.settings.max_steps

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        shown = () if self.past_calls.fit is None else self.past_calls.fit.metric_logger.bar_names
        return {name: value for name, value in self.run_state.metrics.items() if name in shown}

    @property
    def fit_loop(self) -> NoReturn:
        raise _Absent("Abreast has no fit_loop. Give limits to a new Trainer, and go on with ckpt_path='last'.")

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.local_rank == 0:
            print(*args, **kwargs)

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Layers get the precision's dtype. They are built on the CPU and initialised, which `empty_init` allows."""
        outer = torch.get_default_dtype()
        torch.set_default_dtype({"64-true": torch.float64, "bf16-true": torch.bfloat16}.get(self.precision, outer))
        try:
            yield
        finally:
            torch.set_default_dtype(outer)

    def call_backward_hook(self, hook: str, *args: Any) -> None:
        """Call a backward hook of the callbacks and the module, unless the micro-batch is a padding batch."""
        if self.require_session().metric_logger.is_suspended:
            return
        for callback in self.callbacks:
            if hasattr(callback, hook):
                getattr(callback, hook)(self, self.model, *args)
        getattr(self.model, hook)(*args)

    def end_backward(self) -> None:
        """The engine owns the backward pass, so `on_after_backward` is called before whatever comes next."""
        if self.lightning_state.in_backward:
            self.lightning_state.in_backward = False
            self.call_backward_hook("on_after_backward")

    def _counts(self, name: str) -> list[float]:
        loaders = () if self.current_session is None else self.current_session.loaders.get(name, ())
        lengths = ((length_of(each.loader), each.limit) for each in loaders)
        return [min((each for each in pair if each is not None), default=math.inf) for pair in lengths]


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(float(value))


def as_lightning(trainer: Trainer | None) -> Attributes:
    """The hooks of this layer are only ever given its own Trainer."""
    return cast(Attributes, trainer)
