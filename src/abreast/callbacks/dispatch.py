"""Finding the hooks that callbacks and a module define."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from abreast.callbacks.base import Callback
from abreast.core.errors import suggestion, warn
from abreast.core.hooks import Hooks, ModuleHooks
from abreast.core.module import Module


def collect_hooks(trainer: object, module: Module, callbacks: Sequence[Callback]) -> Hooks:
    listeners: dict[str, list[Callable[..., Any]]] = {}
    owners: list[tuple[object, type, tuple[object, ...]]] = [(c, Callback, (trainer, module)) for c in callbacks]
    for owner, base, leading in [*owners, (module, ModuleHooks, ())]:
        known = [name for name in vars(base) if not name.startswith("_")]
        _warn_of_unknown(owner, known)
        for name in known:
            method = getattr(owner, name)
            if getattr(method, "__func__", None) is not getattr(base, name):
                listener = partial(method, *leading)
                if "dataloader_idx" in inspect.signature(getattr(base, name)).parameters:
                    listener = _with_optional_last(listener, 4 if name.endswith("_end") else 3)
                listeners.setdefault(name, []).append(listener)
    return Hooks(listeners)


def _with_optional_last(listener: Any, count: int) -> Any:
    try:
        inspect.signature(listener).bind(*range(count))
    except TypeError:
        return lambda *args: listener(*args[:-1])
    return listener


def _warn_of_unknown(owner: object, known: list[str]) -> None:
    for name in dir(type(owner)):
        if name.startswith("on_") and name not in known and inspect.isfunction(getattr(type(owner), name)):
            warn(
                f"{type(owner).__name__}.{name} is not a hook, so the Trainer never calls it. {suggestion(name, known)}"
            )
