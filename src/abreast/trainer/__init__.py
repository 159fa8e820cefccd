"""Turning a user's arguments into a run."""

from abreast.trainer.trainer import Trainer

__all__ = ["Trainer"]
