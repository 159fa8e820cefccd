"""Hyperparameters that are classes or functions, which a checkpoint holds by name."""

import enum
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_KEY = "abreast.reference"
# A model calls what it is given. Without the user's trust, a checkpoint may only name things that compute.
_SAFE_BASES = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
_SAFE_MODULES = "torch.nn.functional", "torch.nn.init"
_SAFE_VALUES = torch.relu, torch.sigmoid, torch.tanh, torch.sin, functools.partial


@dataclass(frozen=True)
class Unresolved:
    """A name that has not been looked up. When it is pickled, loading it looks the name up."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def reference_to(name: str) -> dict[str, Any]:
    """`name` is like "torch.nn:ReLU"."""
    return {_KEY: name}


def with_references(value: Any) -> Any:
    """The value, with plain data in place of the classes, functions, partials, dtypes and enum members in it."""
    if isinstance(value, functools.partial):
        parts = {"function": value.func, "args": value.args, "keywords": value.keywords}
        return reference_to("functools:partial") | with_references(parts)
    if isinstance(value, torch.dtype):
        return reference_to(str(value).replace(".", ":"))
    if isinstance(value, enum.Enum):
        return reference_to(f"{type(value).__module__}:{type(value).__qualname__}.{value.name}")
    if inspect.isbuiltin(value) and value.__module__:
        return reference_to(f"{value.__module__}:{value.__name__}")
    if inspect.isclass(value) or inspect.isfunction(value):
        return reference_to(f"{value.__module__}:{value.__qualname__}")
    return _inside(value, with_references)


def resolved(value: Any, *, trusted: bool) -> Any:
    """The reverse of `with_references`. What cannot be found, or needs trust, is left as an `Unresolved`."""
    if not isinstance(value, Mapping) or _KEY not in value:
        return _inside(value, functools.partial(resolved, trusted=trusted))
    found = _look_up(str(value[_KEY]), trusted=trusted)
    if found is not functools.partial or "function" not in value:
        return found
    function, args, keywords = (resolved(value[key], trusted=trusted) for key in ("function", "args", "keywords"))
    return unresolved_in([function, args, keywords]) or functools.partial(function, *args, **keywords)


def unresolved_in(value: Any) -> Unresolved | None:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return value if isinstance(value, Unresolved) else next(filter(None, map(unresolved_in, items)), None)


def _inside(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: convert(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert(item) for item in value]
    return tuple(map(convert, value)) if type(value) is tuple else value


def _look_up(name: str, *, trusted: bool) -> Any:
    module, _, path = name.partition(":")
    try:
        # Importing a module runs it, and so may reading one of its lazy attributes.
        found = (
            pkgutil.resolve_name(name)
            if trusted
            else functools.reduce(inspect.getattr_static, path.split("."), sys.modules[module])
        )
    except (ImportError, AttributeError, KeyError, ValueError):
        return Unresolved(name)
    return found if trusted or _is_safe(found) else Unresolved(name)


def _is_safe(found: Any) -> bool:
    if isinstance(found, torch.dtype | enum.Enum) or any(found is each for each in _SAFE_VALUES):
        return True
    if inspect.isclass(found):
        return issubclass(found, _SAFE_BASES)
    name = getattr(found, "__name__", "")
    is_torchs = inspect.isroutine(found) and str(found.__module__).startswith("torch")
    return is_torchs and any(getattr(sys.modules[module], name, None) is found for module in _SAFE_MODULES)
