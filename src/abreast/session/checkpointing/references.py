"""What an optimizer's state refers to, in terms that mean the same in another process.

A parameter, or its `id`, becomes its name. A helper object of the optimizer's own package, such as GaLore's projector,
becomes its class's name and its attributes. Reading that back imports nothing and calls no constructor.
"""

import collections
import copy
import enum
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.errors import CheckpointError
from abreast.utils.generators import is_generator, is_packed, packed, unpacked
from abreast.utils.optimizers import inner_optimizers, is_optimizer
from abreast.utils.tensors import has_inner_tensors

_SEQUENCES = (list, tuple, set, collections.deque)
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class References:
    def __init__(self, optimizer: Optimizer, names: Mapping[Tensor, str]) -> None:
        self._names = {id(parameter): name for parameter, name in names.items()}
        self._parameters = {name: parameter for parameter, name in names.items()}
        self._device = next((parameter.device for parameter in names if not parameter.is_meta), torch.device("cpu"))
        classes = [cls for each in (optimizer, *inner_optimizers(optimizer)) for cls in type(each).__mro__]
        self._packages = {_package_of(cls) for cls in classes} - {"torch", "builtins", "abc", "typing"}
        self._seen: set[int] = set()

    def by_name(self, value: Any) -> Any:
        """A copy of the containers, with a tagged tuple for each reference. What has none is left as it is."""
        self._seen.clear()
        return _mapped(self._tag, value)

    def resolved(self, value: Any) -> Any:
        """Undoes `by_name`."""
        return _mapped(self._untag, value)

    def _tag(self, node: Any) -> Any:
        if id(node) in self._names:
            return "$parameter", self._names[id(node)]
        if type(node) is int and node in self._names:
            return "$parameter id", self._names[node]
        if is_generator(node):
            return packed(node)
        if isinstance(node, torch.dtype):
            return "$dtype", str(node)
        kind: Any = type(node)
        # An object that occurs twice is tagged only once, since it would be read back as two objects.
        if self._class_named(name := f"{kind.__module__}:{kind.__qualname__}") is kind and id(node) not in self._seen:
            if isinstance(node, enum.Enum):
                return "$enum", name, node.name
            self._seen.add(id(node))
            if isinstance(node, Tensor) and has_inner_tensors(node):
                inner, metadata = node.__tensor_flatten__()  # type: ignore[attr-defined]
                parts = {part: getattr(node, part) for part in inner}
                return "$wrapper", name, *_mapped(self._tag, (parts, metadata, node.shape, node.stride()))
            if kind.__new__ is object.__new__ and hasattr(node, "__dict__") and not is_optimizer(node):
                return "$object", name, _mapped(self._tag, vars(node))
        return ("$on the device", node) if type(node) is Tensor and not node.is_cpu else None

    def _untag(self, node: Any) -> Any:
        if type(node) is not tuple or not node or not isinstance(node[0], str):
            return None
        if is_packed(node):
            return unpacked(node)
        readers: dict[str, Callable[..., Any]] = {
            "$dtype": _DTYPES.__getitem__,
            "$parameter": self._parameters.__getitem__,
            "$parameter id": lambda name: id(self._parameters[name]),
            "$on the device": lambda tensor: tensor.to(self._device),
            "$enum": lambda name, member: self._require_class(name)[member],
            "$wrapper": lambda name, *parts: self._require_class(name).__tensor_unflatten__(*self.resolved(parts)),
            "$object": self._rebuild,
        }
        return readers[node[0]](*node[1:]) if node[0] in readers else None

    def _rebuild(self, name: str, attributes: dict[str, Any]) -> Any:
        instance = object.__new__(self._require_class(name))
        vars(instance).update(self.resolved(attributes))
        return instance

    def _require_class(self, name: str) -> Any:
        if (kind := self._class_named(name)) is None:
            raise CheckpointError(f"The optimizer's saved state has a {name}, which is not a class of its package.")
        return kind

    def _class_named(self, name: str) -> type | None:
        module, _, path = name.partition(":")
        if module.partition(".")[0] not in self._packages:
            return None
        scope: Any = sys.modules.get(module)
        kind = functools.reduce(lambda owner, part: getattr(owner, "__dict__", {}).get(part), path.split("."), scope)
        return kind if isinstance(kind, type) and _package_of(kind) in self._packages else None


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (dict, *_SEQUENCES)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _mapped(replace: Callable[[Any], Any], node: Any) -> Any:
    """Apply `replace` throughout nested containers. Where it returns None, keep the node and recurse into it."""
    if (replacement := replace(node)) is not None:
        return replacement
    if isinstance(node, dict):
        twin = copy.copy(node)
        twin.clear()
        twin.update({_mapped(replace, key): _mapped(replace, value) for key, value in node.items()})
        return twin
    if type(node) not in _SEQUENCES:
        return node
    items = [_mapped(replace, item) for item in node]
    return collections.deque(items, node.maxlen) if isinstance(node, collections.deque) else type(node)(items)
