"""Code that runs at set points of a run."""

from abreast.callbacks.base import Callback
from abreast.callbacks.early_stopping import EarlyStopping

__all__ = ["Callback", "EarlyStopping"]
