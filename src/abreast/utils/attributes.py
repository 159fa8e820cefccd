"""The state that an object keeps in its attributes, where no `state_dict` tells of it.

A resumed script builds the object again. Only what the run has changed since then needs saving, and that is found by
comparing signatures of the attributes, which is cheap even for an attribute that holds a dataset.
"""

import collections
import inspect
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast.utils.dtypes import as_indexable
from abreast.utils.generators import get_state, is_generator, is_packed, packed, unpacked

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype)
_SEQUENCES = (list, tuple, collections.deque)
_CONTAINERS = (*_SEQUENCES, set, frozenset, dict)
# A longer container is data, whose items are not searched for attributes.
_LONGEST_SEARCHED = 1000
_MOST_FIELDS = 20_000
# How many values a signature looks at.
_SAMPLE_SIZE = 256


class Field(NamedTuple):
    """An attribute, or an item of a container that has objects in it."""

    owner: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.owner[self.key]


class Attributes:
    """The attributes of `root` and of the objects that it holds, by paths such as "sampler.epoch"."""

    def __init__(self, root: object, skips: Callable[[Any], bool] = lambda _: False) -> None:
        """`skips` is true of values whose state is someone else's to save."""
        self._root, self._skips = root, skips
        self._initial = self.signatures()

    def fields(self) -> dict[str, Field]:
        found: dict[str, Field] = {}
        queue, seen = [("", self._root)], {id(self._root)}
        for path, node in queue:
            owner = node if isinstance(node, _CONTAINERS) else getattr(node, "__dict__", {})
            for key, value in list(owner.items() if isinstance(owner, Mapping) else enumerate(owner)):
                if self._skips(value):
                    continue
                found[name := f"{path}.{key}" if path else str(key)] = Field(owner, key)
                if id(value) not in seen and _has_fields(value) and len(found) < _MOST_FIELDS:
                    seen.add(id(value))
                    queue.append((name, value))
        return found

    def signatures(self) -> dict[str, object]:
        return {path: signature(field.value) for path, field in self.fields().items()}

    def changed(self) -> dict[str, Any]:
        """The values that have changed since this object was made, not copied. A generator is returned packed."""
        values = {path: field.value for path, field in self.fields().items()}
        return {
            path: packed(value) if is_generator(value) else value
            for path, value in values.items()
            if not inspect.isroutine(value) and signature(value) != self._initial.get(path, ())
        }

    def generators(self) -> dict[str, Any]:
        return {path: packed(field.value) for path, field in self.fields().items() if is_generator(field.value)}

    def restore(self, values: Mapping[str, Any]) -> None:
        """In place where it can be, since other objects may hold the same list, dict or generator."""
        fields = self.fields()
        for path, value in values.items():
            parent, _, name = path.rpartition(".")
            if path in fields:
                _assign(fields[path], value)
            elif not parent or parent in fields:
                node = fields[parent].value if parent else self._root
                (node if isinstance(node, dict) else vars(node))[name] = _merged(None, value)
            # The attribute counts as changed from here on, even if this object happened to start with that value.
            self._initial.pop(path, None)


def is_small_and_plain(value: Any, limit: int) -> bool:
    """Whether it is made of numbers, strings and arrays, and of at most `limit` values."""
    for count, node in enumerate(_nodes(value)):
        if isinstance(node, Tensor | np.ndarray):
            limit -= node.numel() if isinstance(node, Tensor) else node.size
        elif not isinstance(node, _SCALARS + _CONTAINERS):
            return False
        if count > limit:
            return False
    return True


def signature(value: Any) -> object:
    """Changes when the value does. Of a large one only a sample is read, so it also has the value's identity."""
    if _has_fields(value):
        # Its fields have signatures of their own.
        return type(value), len(value) if isinstance(value, _CONTAINERS) else None
    if is_generator(value):
        return type(value), signature(get_state(value))
    sample = itertools.islice(_nodes(value, _SAMPLE_SIZE), 4 * _SAMPLE_SIZE)
    return tuple(map(_shallow_signature, sample))


def _shallow_signature(node: Any) -> object:
    if isinstance(node, _SCALARS):
        return node if isinstance(node, str | bytes) else repr(node)
    if isinstance(node, _CONTAINERS):
        return type(node), len(node), id(node) if len(node) > _SAMPLE_SIZE and not isinstance(node, tuple) else None
    if isinstance(node, np.ndarray):
        return node.shape, repr(node.flat[:: node.size // _SAMPLE_SIZE | 1].tolist())
    # Another process may write to shared memory at any time, and every process sees it.
    if type(node) is Tensor and node.is_cpu and node.layout == torch.strided and not node.is_shared():
        if node.is_quantized:
            return id(node)
        places = torch.arange(0, node.numel(), node.numel() // _SAMPLE_SIZE | 1, device="cpu")
        return node.shape, repr(as_indexable(node.detach()).take(places).tolist())
    return id(node)


def _nodes(value: Any, sample: int | None = None) -> Iterator[Any]:
    """The value and all that is in it, or `sample` items of each container."""
    queue = collections.deque([iter([value])])
    while queue:
        for node in queue.popleft():
            yield node
            if isinstance(node, list | tuple) and sample:
                # A generator's state has its position last.
                queue.append(iter([*node[:: len(node) // sample + 1], *node[-1:]]))
            elif isinstance(node, _CONTAINERS):
                items = itertools.chain.from_iterable(node.items()) if isinstance(node, dict) else node
                queue.append(itertools.islice(items, sample))


def _has_fields(value: Any, depth: int = 2) -> bool:
    if isinstance(value, dict | list | tuple):
        items: Collection[Any] = value.values() if isinstance(value, dict) else value
        if not depth or len(items) > _LONGEST_SEARCHED:
            return False
        if isinstance(value, dict) and not all(isinstance(key, str | int) for key in value):
            return False
        return any(is_generator(item) or isinstance(item, Iterator) or _has_fields(item, depth - 1) for item in items)
    is_value = isinstance(value, (*_SCALARS, *_CONTAINERS, Tensor, np.ndarray)) or is_generator(value)
    is_code = (
        isinstance(value, nn.Module | logging.Logger | type) or inspect.ismodule(value) or inspect.isroutine(value)
    )
    return hasattr(value, "__dict__") and not is_code and not is_value


def _assign(field: Field, value: Any) -> None:
    merged = _merged(field.value, value)
    if not isinstance(field.owner, tuple):
        field.owner[field.key] = merged


def _merged(current: Any, value: Any) -> Any:
    """`current`, made equal to `value`, where that can be done. Otherwise `value`."""
    if is_packed(value):
        return unpacked(value, current)
    if is_generator(current) and is_generator(value):
        return unpacked(packed(value), current)
    if isinstance(current, dict) and isinstance(value, dict):
        items = {key: _merged(current.get(key), item) for key, item in value.items()}
        current.clear()
        current.update(items)
    elif isinstance(current, list) and isinstance(value, list):
        current[:] = map(_merged, [*current, *[None] * len(value)], value)
    elif type(current) is Tensor and type(value) is Tensor:
        return value.to(current.device)
    else:
        return value
    return current
