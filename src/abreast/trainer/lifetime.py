"""Freeing a model as soon as the script has let go of it, so that a sweep holds one at a time."""

import gc
import sys
import weakref
from functools import partial
from typing import Any

from torch import nn

from abreast.core.module import Module
from abreast.strategies.mesh.layout import is_sharded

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


def leave_state_with_module(trainer: Any) -> None:
    """For a Trainer that is being deleted. `module.trainer` still works afterwards, and gives one like it."""
    link = vars(trainer).pop("_link", None)
    if link is None or not link.belongs_to(trainer) or sys.is_finalizing():
        return
    state = vars(trainer).copy()
    vars(trainer).clear()
    model = state.pop("model", None)
    last = None if model is None else weakref.ref(model)
    if (engine := state.get("_engine")) is not None:
        engine.module, engine.wrapped = None, None if engine.wrapped is model else engine.wrapped
    link.revive = partial(_revived, type(trainer), state, last)
    may_be_in_a_cycle = model is not None and is_sharded(model) and not state.get("_is_revived")
    del link, state, model, engine
    if may_be_in_a_cycle:
        gc.collect()


def _revived(kind: type, state: dict[str, Any], last: weakref.ref[Module] | None, module: Module) -> Any:
    trainer: Any = object.__new__(kind)
    vars(trainer).update(state, model=module, _is_revived=True)
    if last is None or last() is not module:
        trainer._engine = trainer._fit = None
    elif (engine := trainer._engine) is not None:
        engine.module, engine.wrapped = module, module if engine.wrapped is None else engine.wrapped
    return trainer
