"""Checking the Trainer's arguments that are objects, and those of its calls."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import nn

from abreast.config import LIMITS, Settings
from abreast.data.loaders import list_loaders
from abreast.errors import ConfigurationError, require_count
from abreast.trainer.callback import Callback
from abreast.trainer.datamodule import DataModule
from abreast.trainer.model_checkpoint import ModelCheckpoint
from abreast.trainer.task import Task


def refuse_nested_call() -> ConfigurationError:
    return ConfigurationError(
        "A Trainer call cannot start inside another. To validate during fit, use val_check_interval."
    )


def with_checkpointing(callbacks: list[Callback], enabled: bool | None) -> list[Callback]:
    identities = [callback.identity for callback in callbacks if isinstance(callback, ModelCheckpoint)]
    if identities and enabled is False:
        raise ConfigurationError("enable_checkpointing=False contradicts the ModelCheckpoint in callbacks. Remove one.")
    if len(set(identities)) < len(identities):
        raise ConfigurationError(
            "Two ModelCheckpoints have the same monitor, or none and the same intervals. Keep one."
        )
    return callbacks if identities or enabled is False else [*callbacks, ModelCheckpoint()]


def for_a_quick_trial(settings: Settings, size: bool | int) -> Settings:
    require_count("fast_dev_run", count := 1 if size is True else size)
    rest: dict[str, Any] = {name: count for name in LIMITS.values() if name != "limit_train_batches"}
    rest |= {"limit_val_batches": 0} if settings.limit_val_batches == 0 else {}
    pace: dict[str, Any] = {"val_check_interval": None, "check_val_every_n_epoch": None, "num_sanity_val_steps": 0}
    return dataclasses.replace(settings, max_steps=count, max_epochs=1, **pace, **rest)


def without_side_effects(callbacks: list[Callback]) -> list[Callback]:
    """The callbacks that remain in a trial, which is to save nothing and to end at its own time."""
    return [callback for callback in callbacks if callback.runs_in_trials]


def makes_loaders(given: object) -> bool:
    return given is None or isinstance(given, DataModule)


def loaders_from(given: Any, module: nn.Module, method: str, name: str, *, required: bool) -> list[Iterable[Any]]:
    """The loaders that were passed, or those that a `DataModule` or else the module makes."""
    if makes_loaders(given):
        make = getattr(module if given is None else given, method, None)
        given = make() if make else None
    loaders = list_loaders(given, name)
    if required and not loaders:
        raise ConfigurationError(f"There is no {name} data. Pass a DataLoader, or a DataModule that defines {method}.")
    return loaders


def training_loader(given: Any, module: nn.Module) -> Iterable[Any]:
    loader, *more = loaders_from(given, module, "train_dataloader", "training", required=True)
    if more:
        raise ConfigurationError(
            "fit takes one training loader, not a list. Join the datasets with ConcatDataset, or pass an "
            "iterable that draws from each."
        )
    return loader


def validation_loaders(given: Any, task: Task, settings: Settings) -> list[Iterable[Any]]:
    """For a fit, which may have none."""
    if settings.limit_val_batches == 0:
        return []
    loaders = loaders_from(given, task.module, "val_dataloader", "validation", required=False)
    if loaders:
        task.step("validation")
    for name in "val_check_interval", "check_val_every_n_epoch":
        if not loaders and getattr(settings, name) is not None:
            raise ConfigurationError(f"{name} is set, but fit has no validation data. Pass some, or leave it out.")
    return loaders
