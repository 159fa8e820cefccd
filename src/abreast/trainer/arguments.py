"""Checking the Trainer's arguments that are objects, and those of its calls."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from abreast.callbacks import EarlyStopping, Profiler, TimeLimit
from abreast.config import LIMITS, Settings
from abreast.data.loaders import list_loaders
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError, require_choice, require_count
from abreast.launch.launcher import Launcher
from abreast.launch.ray import RayLauncher
from abreast.launch.spawn import SpawnLauncher
from abreast.trainer.callback import Callback
from abreast.trainer.datamodule import DataModule
from abreast.trainer.model_checkpoint import ModelCheckpoint
from abreast.trainer.module import Module

T = TypeVar("T")


def instances(name: str, given: Any, kind: type[T]) -> list[T]:
    """`None`, one object or several, as a list."""
    items: list[Any] = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            is_class = isinstance(item, type) and issubclass(item, kind)
            advice = f"Call it: {item.__name__}(...)." if is_class else f"Subclass abreast's {kind.__name__}."
            raise ConfigurationError(f"{name} holds {item!r}, which is not a {kind.__name__} object. {advice}")
    return items


def launcher_named(given: object) -> Launcher | None:
    if isinstance(given, Launcher):
        return given
    require_choice("launcher", given, ("auto", "spawn", "ray"))
    return None if given == "auto" else SpawnLauncher() if given == "spawn" else RayLauncher()


def require_flags(**flags: object) -> None:
    for name, value in flags.items():
        if value is not None and not isinstance(value, bool):
            raise ConfigurationError(f"{name} must be True or False, not {value!r}.")


def users_module(given: object) -> Module:
    """The Module itself, out of the wrapper that `torch.compile` may have put round it."""
    module = given._modules.get("_orig_mod", given) if isinstance(given, nn.Module) else given
    if not isinstance(module, Module):
        raise ConfigurationError(
            f"The Trainer needs an abreast.Module, not a {type(module).__name__}. Subclass abreast.Module, "
            "hold your network in it, and define training_step and configure_optimizers."
        )
    require_flags(find_unused_parameters=module.find_unused_parameters)
    if module._services is not None:
        raise refuse_nested_call()
    module._compiler = None if module is given else vars(given)["dynamo_ctx"]
    return module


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
    """Those that remain in a trial, which is to save nothing and to end at its own time."""
    return [each for each in callbacks if not isinstance(each, ModelCheckpoint | EarlyStopping | TimeLimit | Profiler)]


def require_location(name: str, given: object) -> None:
    if given is not None and (not isinstance(given, str | os.PathLike) or given == ""):
        raise ConfigurationError(f"{name} must be a path or a URL, not {given!r}.")


def makes_loaders(given: object) -> bool:
    return given is None or isinstance(given, DataModule)


def loaders_from(given: Any, module: Module, method: str, name: str, *, required: bool) -> list[Iterable[Any]]:
    """The loaders that were passed, or those that a `DataModule` or else the module makes."""
    if makes_loaders(given):
        make = getattr(module if given is None else given, method, None)
        given = make() if make else None
    loaders = list_loaders(given, name)
    if required and not loaders:
        raise ConfigurationError(f"There is no {name} data. Pass a DataLoader, or a DataModule that defines {method}.")
    return loaders


def require_agreement(own: dict[str, Any], comm: Communicator) -> None:
    first = comm.broadcast_object(own)
    if not comm.reduce_values([own != first])[0]:
        return
    for rank, other in enumerate(comm.all_gather_object(own)):
        for name, value in other.items():
            if value != first[name]:
                raise ConfigurationError(
                    f"The ranks disagree on {name}: rank 0 has {first[name]!r} and rank {rank} has {value!r}. "
                    "Every rank must make the same Trainer calls with the same settings."
                )
