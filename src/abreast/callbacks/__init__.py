"""Code that runs at set points of a run."""

from abreast.callbacks.early_stopping import EarlyStopping
from abreast.callbacks.model_summary import ModelSummary
from abreast.callbacks.monitors import GradientNormMonitor, LearningRateMonitor
from abreast.callbacks.prediction_writer import PredictionWriter
from abreast.callbacks.profiler import Profiler
from abreast.callbacks.throughput import ThroughputMonitor
from abreast.callbacks.time_limit import TimeLimit
from abreast.callbacks.weight_averaging import WeightAveraging
from abreast.trainer.callback import Callback
from abreast.trainer.model_checkpoint import ModelCheckpoint

__all__ = [
    "Callback",
    "EarlyStopping",
    "GradientNormMonitor",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "PredictionWriter",
    "Profiler",
    "ThroughputMonitor",
    "TimeLimit",
    "WeightAveraging",
]
