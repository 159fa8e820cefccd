"""Where a run's metrics are written."""

from abreast.loggers.base import Logger
from abreast.loggers.files import CSVLogger, JSONLinesLogger
from abreast.loggers.services import MLflowLogger, TensorBoardLogger, WandbLogger

__all__ = ["CSVLogger", "JSONLinesLogger", "Logger", "MLflowLogger", "TensorBoardLogger", "WandbLogger"]
