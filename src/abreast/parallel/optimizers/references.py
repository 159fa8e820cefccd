"""Finding and replacing the parameters that an optimizer refers to, wherever it keeps them."""

import collections
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from abreast._compat.optimizers import is_hook_table
from abreast.utils.patching import PatchedMethod

_CONTAINERS = (dict, list, tuple, set, collections.deque)
_SCALARS = {bool, int, float, str, type(None)}
_NOT_ENTERED = (Tensor, nn.Module, type, PatchedMethod, functools.partial, logging.Logger)


def reachable(optimizer: object) -> Iterator[Any]:
    """The optimizer, and each object, container and tensor in its attributes, once. Its hooks are left out."""
    queue, seen = [optimizer], {id(optimizer)}
    for node in queue:
        yield node
        if isinstance(node, dict):
            items = [item for key, value in node.items() if not is_hook_table(key) for item in (key, value)]
        elif isinstance(node, _CONTAINERS):
            items = list(node)
        else:
            is_entered = not (isinstance(node, _NOT_ENTERED) or inspect.isroutine(node) or inspect.ismodule(node))
            items = [vars(node)] if is_entered and hasattr(node, "__dict__") else []
        for item in items:
            if type(item) not in _SCALARS and id(item) not in seen:
                seen.add(id(item))
                queue.append(item)


def replace_tensors(optimizer: object, replacements: Mapping[int, Tensor]) -> None:
    """In place, by each tensor's `id`. Some optimizers use that number as a key, so it is replaced too."""

    def replaced(value: Any) -> Any:
        if isinstance(value, Tensor):
            return replacements.get(id(value), value)
        if type(value) is int:
            return id(replacements[value]) if value in replacements else value
        return _map_tuple(replaced, value) if isinstance(value, tuple) else value

    # Only containers that change are written to, since the optimizer may share others with the rest of the program.
    for node in list(reachable(optimizer)):
        if isinstance(node, dict | list | set | collections.deque):
            before = tuple(node.items() if isinstance(node, dict) else node)
            if (after := replaced(before)) is not before:
                node.clear()
                (node.update if isinstance(node, dict | set) else node.extend)(after)


def _map_tuple(function: Callable[[Any], Any], node: tuple[Any, ...]) -> tuple[Any, ...]:
    items = [function(item) for item in node]
    if all(new is old for new, old in zip(items, node, strict=True)):
        return node
    return type(node)(*items) if hasattr(node, "_fields") else tuple(items)
