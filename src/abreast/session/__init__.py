"""The Session, which owns all the state of a run. `core` is what the Trainer uses, and `session` what scripts do."""

from abreast.session.batches import Batches
from abreast.session.core import SessionCore
from abreast.session.session import BatchResult, Session
from abreast.session.steps import Step

__all__ = ["BatchResult", "Batches", "Session", "SessionCore", "Step"]
