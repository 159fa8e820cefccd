"""Abreast: a PyTorch trainer that gives the same run on any number of devices."""

from importlib import import_module
from typing import TYPE_CHECKING

from abreast.launch.own import adopt_job as _adopt_job

if TYPE_CHECKING:
    from abreast import callbacks, data, loggers, recipes, strategies
    from abreast.core.datamodule import DataModule
    from abreast.core.errors import AbreastError, AbreastWarning, CheckpointError, ConfigurationError, TrainingError
    from abreast.core.module import Module
    from abreast.launch.ray import RayLauncher
    from abreast.rehearsal.check import check
    from abreast.rehearsal.finders import find_batch_size, find_learning_rate
    from abreast.trainer import Trainer

__all__ = [
    "AbreastError",
    "AbreastWarning",
    "CheckpointError",
    "ConfigurationError",
    "DataModule",
    "Module",
    "RayLauncher",
    "Trainer",
    "TrainingError",
    "callbacks",
    "check",
    "data",
    "find_batch_size",
    "find_learning_rate",
    "loggers",
    "recipes",
    "strategies",
]

# Names resolve on first use, so that `abreast --help` does not wait for torch.
_HOMES = {
    "AbreastError": "core.errors",
    "AbreastWarning": "core.errors",
    "CheckpointError": "core.errors",
    "ConfigurationError": "core.errors",
    "DataModule": "core.datamodule",
    "Module": "core.module",
    "RayLauncher": "launch.ray",
    "Trainer": "trainer",
    "TrainingError": "core.errors",
    "check": "rehearsal.check",
    "find_batch_size": "rehearsal.finders",
    "find_learning_rate": "rehearsal.finders",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"abreast.{_HOMES[name]}"), name)
        if name in __all__:
            return import_module(f"abreast.{name}")
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


_adopt_job()
