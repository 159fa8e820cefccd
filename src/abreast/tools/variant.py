"""A Trainer like the user's, for a run that is to leave nothing behind."""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from abreast.callbacks import Callback
from abreast.session.state import RunState
from abreast.trainer.arguments import without_side_effects
from abreast.trainer.trainer import Trainer


def variant_of(trainer: Trainer, callbacks: Sequence[Callback], **settings: Any) -> Trainer:
    twin = copy.copy(trainer)
    twin._settings = dataclasses.replace(trainer._settings, num_sanity_val_steps=0, **settings)
    twin.callbacks = [*without_side_effects(trainer.callbacks), *callbacks]
    twin.loggers, twin.enable_progress_bar = [], False
    twin._progress, twin._metrics, twin.metric_names, twin._feeds = RunState(), {}, set(), {}
    twin._run_folder = twin._fit = None
    return twin


@contextmanager
def without_notices() -> Iterator[None]:
    logger = logging.getLogger("abreast")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
