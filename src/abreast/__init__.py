"""Abreast: a PyTorch trainer that gives the same run on any number of devices."""

from importlib import import_module
from typing import TYPE_CHECKING

from abreast._moved import answer_to_old_paths as _answer_to_old_paths
from abreast.launch.local_job import adopt_job as _adopt_job

if TYPE_CHECKING:
    from abreast import callbacks, data, loggers, recipes, strategies
    from abreast.errors import AbreastError, AbreastWarning, CheckpointError, ConfigurationError, TrainingError
    from abreast.integrations import replace_trainer
    from abreast.launch.ray import RayLauncher
    from abreast.session import Session
    from abreast.tools.check.comparison import check
    from abreast.tools.finders import find_batch_size, find_learning_rate
    from abreast.trainer.datamodule import DataModule
    from abreast.trainer.module import Module
    from abreast.trainer.trainer import Trainer

__all__ = [
    "AbreastError",
    "AbreastWarning",
    "CheckpointError",
    "ConfigurationError",
    "DataModule",
    "Module",
    "RayLauncher",
    "Session",
    "Trainer",
    "TrainingError",
    "callbacks",
    "check",
    "data",
    "find_batch_size",
    "find_learning_rate",
    "loggers",
    "recipes",
    "replace_trainer",
    "strategies",
]

# Names resolve on first use, so that `abreast --help` does not wait for torch.
_HOMES = {
    "AbreastError": "errors",
    "AbreastWarning": "errors",
    "CheckpointError": "errors",
    "ConfigurationError": "errors",
    "DataModule": "trainer.datamodule",
    "Module": "trainer.module",
    "RayLauncher": "launch.ray",
    "Session": "session",
    "Trainer": "trainer.trainer",
    "TrainingError": "errors",
    "check": "tools.check.comparison",
    "find_batch_size": "tools.finders",
    "find_learning_rate": "tools.finders",
    "replace_trainer": "integrations",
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


_answer_to_old_paths()
_adopt_job()
