"""Where a run's metrics are written."""

from abreast.loggers.base import Logger
from abreast.loggers.jsonl import JSONLinesLogger

__all__ = ["JSONLinesLogger", "Logger"]
