"""Freeing a model as soon as the script has let go of it, so that a sweep holds one at a time."""

import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from abreast.parallel.layout import is_sharded
from abreast.session import SessionCore
from abreast.trainer.callback import Callback
from abreast.trainer.datamodule import DataModule

# A smaller model is not worth a full collection, which takes a good part of a second.
_SMALLEST_BYTES = 8 << 20
# Models that may be held only by a reference cycle, which FSDP, DeepSpeed and users' callbacks make.
_worth_collecting: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@dataclass
class PastCalls:
    """What a Trainer keeps of its calls on its current model, so that it can save and gather weights afterwards."""

    latest: SessionCore | None = None
    # The latest fit, while the weights are still its own, with the callbacks and the DataModule that it had.
    fit: SessionCore | None = None
    callbacks: Sequence[Callback] = ()
    data: DataModule | None = None


def collect_earlier_models(module: nn.Module) -> None:
    """Before a call takes memory for `module`."""
    if any(earlier is not module for earlier in _worth_collecting):
        gc.collect()
        # Those that are left are in use.
        _worth_collecting.clear()


def note_model(module: nn.Module) -> None:
    """After a call."""
    size = sum(p.numel() * p.element_size() for p in module.parameters() if not nn.parameter.is_lazy(p))
    if size >= _SMALLEST_BYTES or is_sharded(module):
        _worth_collecting.add(module)


def leave_state_with_module(trainer: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """For a Trainer that is being deleted. `module.trainer` still works afterwards, and gives one like it."""
    # When Python exits, this module's globals may be gone already.
    if is_finalizing() or (link := vars(trainer).pop("trainer_link", None)) is None or not link.belongs_to(trainer):
        return
    state = vars(trainer).copy()
    vars(trainer).clear()
    model = state.pop("model", None)
    last = None if model is None else weakref.ref(model)
    _replace_module(state, model, None)
    link.revive = partial(_revived, type(trainer), state, last)
    may_be_in_a_cycle = model is not None and is_sharded(model) and not state.get("_is_revived")
    del link, state, model
    if may_be_in_a_cycle:
        gc.collect()


def _revived(kind: type, state: dict[str, Any], last: weakref.ref[nn.Module] | None, module: nn.Module) -> Any:
    if last is None or last() is not module:
        state = state | {"past_calls": PastCalls()}
    _replace_module(state, None, module)
    trainer: object = object.__new__(kind)
    vars(trainer).update(state, model=module, _is_revived=True)
    return trainer


def _replace_module(state: dict[str, Any], old: nn.Module | None, new: Any) -> None:
    """In the latest call's engine and the latest fit's, through which alone the Trainer's state refers to it."""
    past = state["past_calls"]
    for engine in {session.engine for session in (past.latest, past.fit) if session is not None}:
        engine.module, engine.wrapped = new, new if engine.wrapped is old else engine.wrapped
