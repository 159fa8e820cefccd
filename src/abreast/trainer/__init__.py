"""The Trainer: a client of the Session, which runs a Module and its callbacks."""

from abreast.trainer.trainer import Trainer

__all__ = ["Trainer"]
