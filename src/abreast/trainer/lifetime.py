"""Freeing a model as soon as the script has let go of it, so that a sweep holds one at a time."""

import gc
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from abreast.parallel.layout import is_sharded
from abreast.trainer.module import Module

# A smaller model is not worth a full collection, which takes a good part of a second.
_SMALLEST_BYTES = 8 << 20
# Models that may be held only by a reference cycle, which FSDP, DeepSpeed and users' callbacks make.
_worth_collecting: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def collect_earlier_models(module: Module) -> None:
    """Before a call takes memory for `module`."""
    if any(earlier is not module for earlier in _worth_collecting):
        gc.collect()
        # Those that are left are in use.
        _worth_collecting.clear()


def note_model(module: Module) -> None:
    """After a call."""
    size = sum(p.numel() * p.element_size() for p in module.parameters() if not nn.parameter.is_lazy(p))
    if size >= _SMALLEST_BYTES or is_sharded(module):
        _worth_collecting.add(module)


def leave_state_with_module(trainer: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """For a Trainer that is being deleted. `module.trainer` still works afterwards, and gives one like it."""
    # When Python exits, this module's globals may be gone already.
    if is_finalizing() or (link := vars(trainer).pop("_link", None)) is None or not link.belongs_to(trainer):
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


def _revived(kind: type, state: dict[str, Any], last: weakref.ref[Module] | None, module: Module) -> Any:
    trainer: Any = object.__new__(kind)
    vars(trainer).update(state, model=module, _is_revived=True)
    if last is None or last() is not module:
        trainer._engine = trainer._fit = None
    else:
        _replace_module(state, None, module)
    return trainer


def _replace_module(state: dict[str, Any], old: Module | None, new: Module | None) -> None:
    """In the latest call's engine and the latest fit's, through which alone the Trainer's state refers to it."""
    fit = state.get("_fit")
    for engine in filter(None, [state.get("_engine"), fit and fit.run.engine]):
        engine.module, engine.wrapped = new, new if engine.wrapped is old else engine.wrapped
