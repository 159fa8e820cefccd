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
from abreast.trainer.lifetime import PastCalls
from abreast.trainer.trainer import Trainer


def variant_of(trainer: Trainer, callbacks: Sequence[Callback], **settings: Any) -> Trainer:
    twin = copy.copy(trainer)
    config = trainer.run_config
    changed = dataclasses.replace(config.settings, num_sanity_val_steps=0, **settings)
    twin.run_config = dataclasses.replace(config, settings=changed, loggers=[], shows_progress=False)
    twin.run_state, twin.past_calls = RunState(trainer.seed), PastCalls(trainer.past_calls.latest)
    twin.callbacks = [*without_side_effects(trainer.callbacks), *callbacks]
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
