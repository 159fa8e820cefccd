"""Code that runs at set points of a run."""

from abreast.callbacks.base import Callback
from abreast.callbacks.early_stopping import EarlyStopping
from abreast.callbacks.model_checkpoint import ModelCheckpoint

__all__ = ["Callback", "EarlyStopping", "ModelCheckpoint"]
