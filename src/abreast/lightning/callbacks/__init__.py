"""Lightning's callbacks."""

from abreast.lightning.aliases import refusing
from abreast.lightning.callbacks.base import Callback, LambdaCallback
from abreast.lightning.callbacks.builtin import (
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateMonitor,
    ModelSummary,
    Timer,
    TQDMProgressBar,
)
from abreast.lightning.callbacks.checkpoint import ModelCheckpoint
from abreast.lightning.callbacks.finetuning import BackboneFinetuning, BaseFinetuning

RichModelSummary, RichProgressBar = ModelSummary, TQDMProgressBar

__all__ = [
    "BackboneFinetuning",
    "BaseFinetuning",
    "Callback",
    "EMAWeightAveraging",
    "EarlyStopping",
    "LambdaCallback",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "Timer",
]

__getattr__ = refusing(
    __name__,
    {
        "BasePredictionWriter": "Use abreast.callbacks.PredictionWriter, or on_predict_batch_end.",
        "BatchSizeFinder": "Use abreast.find_batch_size.",
        "DeviceStatsMonitor": "Use abreast.callbacks.ThroughputMonitor.",
        "GradientAccumulationScheduler": "A run keeps its global batch. Start a new one from its weights.",
        "LearningRateFinder": "Use Tuner(trainer).lr_find.",
        "ModelPruning": "Call torch.nn.utils.prune in on_train_epoch_end.",
        "OnExceptionCheckpoint": "A signal saves by itself. Give the ModelCheckpoint an interval for the rest.",
        "StochasticWeightAveraging": "Use abreast.callbacks.WeightAveraging(decay=None).",
        "ThroughputMonitor": "Use abreast.callbacks.ThroughputMonitor.",
        "WeightAveraging": "Use abreast.callbacks.WeightAveraging.",
    },
)
